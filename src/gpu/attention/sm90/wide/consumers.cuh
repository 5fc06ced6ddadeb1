#pragma once

// The two warpgroups that multiply in the Hopper kernel for wide heads. The first scores each block
// of keys and hands the weights over. Each then multiplies them by its half of the values, the
// second while the first is already at the next scores. The second also loads the queries.

#include <cstdint>

#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/attention/sm80/wide/output.cuh"
#include "gpu/attention/sm80/wide/score.cuh"
#include "gpu/attention/sm90/wide/pipeline.cuh"
#include "gpu/attention/sm90/wide/producers.cuh"
#include "gpu/attention/sm90/wide/stage_reader.cuh"
#include "gpu/base/sm90/wgmma.cuh"

namespace infini::ops::gpu::wide {

inline constexpr int kKeySteps = kBlockKeys / 16;

__device__ __forceinline__ int GroupThread() {
  return static_cast<int>(threadIdx.x % kWarpgroupThreads);
}

// Of this warp, within the tile.
__device__ __forceinline__ int FirstRow() { return GroupThread() / kWarpSize * 16; }

// A consumer's half of the tile's output.
template <typename T>
class OutputHalf {
 public:
  __device__ explicit OutputHalf(int half) : half_(half) {}

  // Multiplies the thread's two rows by `corrections`, which are nearly always 1.
  __device__ __forceinline__ void Rescale(float2 corrections) {
    if (__any_sync(kAllLanes, corrections.x != 1 || corrections.y != 1)) {
#pragma unroll
      for (int i = 0; i < kHalfDims / 2; ++i) {
        sums_[i] *= AccumulatorRowStep(i) == 0 ? corrections.x : corrections.y;
      }
    }
    PinRegisters(sums_);
  }

  // Issues the product of the weights of 16 keys, from `16 * step` on, with their values.
  __device__ __forceinline__ void Issue(const uint32_t (&weights)[4], const Rows& values, int step,
                                        bool accumulate) {
    const uint64_t first =
        WgmmaDescriptor(SharedAddress(values.rows[half_ * kHalfDims / kBoxDims]), Rows::kBoxBytes);
    Wgmma<T, true>(sums_, weights, AdvanceDescriptor(first, 16 * step * kSwizzleBytes), accumulate);
  }

  __device__ __forceinline__ void Await() {
    WgmmaCommit();
    WgmmaWait<0>();
    PinRegisters(sums_);
  }

  __device__ __forceinline__ void Store(const Params& params, const Piece& piece,
                                        const SoftmaxState (&states)[2]) {
    StoreHalf<T>(params, piece, FirstRow(), half_, sums_, states);
  }

 private:
  const int half_;
  // Left undefined, the accumulators make CUDA 12.4 serialize `wgmma`.
  float sums_[kHalfDims / 2] = {};
};

template <typename T>
class FirstConsumer {
 public:
  __device__ FirstConsumer(const Params& params, Shared& shared)
      : params_(params), shared_(shared), stages_(params, shared) {}

  __device__ __forceinline__ void Attend(const Piece& piece) {
    const Attention::Args& args = params_.args;
    const int first_key = Uniform(piece.first_key);
    const int end_key = first_key + Uniform(piece.num_blocks) * kBlockKeys;
    attention::KeyRange common =
        prefill::CommonKeys(args, piece.band, 0, piece.band.num_queries - 1);
    common = {Uniform(common.begin), Uniform(common.end)};
    const float scale = attention::ScaleOf(args, RowTile(params_.plan).kv_head);
    softmax_ = {};
    BarSync(kQueriesFull, kConsumerThreads);
#pragma unroll 1
    for (int key = first_key; key < end_key; key += kBlockKeys) {
      stages_.Await();
      const Rows& keys = stages_.rows();
      if (args.head_dim > kMaxValueDims) {
        Multiply<kMaxKeyDims>(keys);
      } else {
        Multiply<kMaxValueDims>(keys);
      }
      stages_.LeaveKeys();
      Score<T>(scores_, params_, piece, FirstRow(), key, common, scale);
      float corrections[4] = {1, 1, 1, 1};
      if (softmax_.Prepare(scores_, params_.temperature) && key > first_key) {
        softmax_.Rescale(corrections);
      }

      stages_.AwaitValues();
      Rows& values = stages_.rows();
      const bool is_edge = key < common.begin || key + kBlockKeys > common.end;
      if (is_edge && params_.uses_tma) Clean(values, piece.visible, key);
      AwaitHandover();
      shared_.handover.corrections[GroupThread()] = {corrections[0], corrections[2]};
      output_.Rescale({corrections[0], corrections[2]});
      // Each step's product runs beside the exponentials of the next.
      uint32_t weights[kKeySteps][4];
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        Weigh(weights[step], step);
        if (step == kKeySteps - 1) shared_.handover.full.Arrive();
        WgmmaFence();
        output_.Issue(weights[step], values, step, key > first_key || step > 0);
      }
      output_.Await();
      stages_.Release();
    }

    SoftmaxState states[2];
    AwaitHandover();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      states[row] = softmax_.State(row, params_.temperature);
      if (piece.has_bad_page) states[row] = SoftmaxState::OfBadRow();
      if (Lane() % 4 == 0) {
        shared_.handover.states[FirstRow() + prefill::LaneRow(row)] = states[row];
      }
    }
    shared_.handover.full.Arrive();
    output_.Store(params_, piece, states);
  }

 private:
  __device__ __forceinline__ void AwaitHandover() {
    parity_ ^= 1;
    shared_.handover.empty.Wait(parity_);
  }

  template <int kDims>
  __device__ __forceinline__ void Multiply(const Rows& keys) {
    uint64_t q = WgmmaDescriptor(SharedAddress(&shared_.q));
    asm volatile("" : "+l"(q));  // Or every step's descriptor is kept in registers for good.
    const uint64_t k = WgmmaDescriptor(SharedAddress(&keys));
    WgmmaFence();
#pragma unroll
    for (int dim = 0; dim < kDims; dim += 16) {
      Wgmma<T>(scores_, AdvanceDescriptor(q, Rows::ColumnOffset(dim)),
               AdvanceDescriptor(k, Rows::ColumnOffset(dim)), dim > 0);
    }
    WgmmaCommit();
    WgmmaWait<0>();
    PinRegisters(scores_);
  }

  // Zeroes the values that no query sees: they may hold NaN, which a weight of 0 does not hide.
  __device__ __forceinline__ void Clean(Rows& values, attention::KeyRange visible, int first_key) {
    // Where keys are values too, the other warps may still be multiplying by them.
    BarSync(kValuesCleaned, kWarpgroupThreads);
#pragma unroll 1
    for (int row = GroupThread() / 8; row < kBlockKeys; row += kWarpgroupThreads / 8) {
      if (visible.Contains(first_key + row)) continue;
#pragma unroll
      for (int box = 0; box < kMaxValueDims / kBoxDims; ++box) {
        values.rows[box][row][Lane() % 8] = {};
      }
    }
    FenceProxyAsync();
    BarSync(kValuesCleaned, kWarpgroupThreads);
  }

  __device__ __forceinline__ void Weigh(uint32_t (&weights)[4], int step) {
    float scores[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = scores_[8 * step + i];
    softmax_.Weigh(scores, params_.temperature);
    prefill::PackWeights<T>(weights, scores);
    shared_.handover.weights[step][GroupThread()] = {weights[0], weights[1], weights[2],
                                                     weights[3]};
  }

  const Params& params_;
  Shared& shared_;
  StageReader<T> stages_;
  uint32_t parity_ = 0;  // Of the handover.
  prefill::RunningSoftmax softmax_;
  float scores_[kBlockKeys / 2] = {};
  OutputHalf<T> output_{0};
};

template <typename T>
class SecondConsumer {
 public:
  __device__ SecondConsumer(const Params& params, Shared& shared)
      : params_(params), shared_(shared), stages_(params, shared) {}

  __device__ __forceinline__ void Run() {
    RingCursor next;
    StartQueries(next);
    shared_.ForEachPiece([&](const Piece& piece) {
      CpAsyncWait<0>();
      FenceProxyAsync();
      BarArrive(kQueriesFull, kConsumerThreads);
      const int num_blocks = Uniform(piece.num_blocks);
#pragma unroll 1
      for (int block = 0; block < num_blocks; ++block) AddBlock(block > 0);
      next.Advance(kPieceStages);
      StartQueries(next);
      AwaitHandover();
      const SoftmaxState* const first = shared_.handover.states + FirstRow();
      const SoftmaxState states[2] = {first[prefill::LaneRow(0)], first[prefill::LaneRow(1)]};
      output_.Store(params_, piece, states);
      shared_.handover.empty.Arrive();
    });
  }

 private:
  __device__ __forceinline__ void AwaitHandover() {
    shared_.handover.full.Wait(parity_);
    parity_ ^= 1;
  }

  // The last weights of the piece before have come, so its queries are no longer read.
  __device__ __forceinline__ void StartQueries(RingCursor position) {
    const Piece* const piece = shared_.AwaitPiece(position);
    if (piece == nullptr) return;
    const attention::Sequence& band = piece->band;
    const Attention::Args& args = params_.args;
#pragma unroll 1
    for (int at = GroupThread() / 8; at < kTileRows; at += kWarpgroupThreads / 8) {
      const prefill::QueryHead row = RowTile(params_.plan).At(params_.plan, at);
      const Element* const source =
          args.q.Row<const Element>(band.index, band.first_query + row.query, row.head);
      CopyRow(shared_.q, at, row.query < band.num_queries ? source : nullptr,
              {sizeof(Element), args.head_dim * static_cast<int>(sizeof(Element))});
    }
    CpAsyncCommit();
  }

  __device__ __forceinline__ void AddBlock(bool accumulate) {
    stages_.Await();
    stages_.LeaveKeys();
    stages_.AwaitValues();
    const Rows& values = stages_.rows();
    AwaitHandover();
    uint32_t weights[kKeySteps][4];
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      reinterpret_cast<uint4&>(weights[step]) = shared_.handover.weights[step][GroupThread()];
    }
    output_.Rescale(shared_.handover.corrections[GroupThread()]);
    WgmmaFence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      output_.Issue(weights[step], values, step, accumulate || step > 0);
    }
    shared_.handover.empty.Arrive();
    output_.Await();
    stages_.Release();
  }

  const Params& params_;
  Shared& shared_;
  StageReader<T> stages_;
  uint32_t parity_ = 0;  // Of the handover.
  OutputHalf<T> output_{1};
};

}  // namespace infini::ops::gpu::wide
