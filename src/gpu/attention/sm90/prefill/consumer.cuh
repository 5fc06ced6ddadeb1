#pragma once

// A warpgroup of the Hopper prefill kernel that computes one strip of every tile.
//
// A step issues the scores of one block of keys and the output of the block before, and weighs the
// scores while the latter runs. The steps run on across tiles, so the tensor cores never drain.
// Warpgroups take turns to issue, which puts one's softmax beside another's products.

#include <cstdint>

#include "gpu/attention/sm80/tile/output.cuh"
#include "gpu/attention/sm80/tile/score.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/attention/sm90/prefill/pipeline.cuh"
#include "gpu/base/sm90/wgmma.cuh"

namespace infini::ops::gpu::prefill {

// With `kScored` it also takes any scale, a soft cap, ALiBi and sinks.
template <typename T, typename Shape, bool kScored>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const HopperParams& params, HopperShared<Shape>& shared,
                                      int warp)
      : params_(params), shared_(shared), group_(warp / 4), first_row_(warp % 4 * 16) {}

  __device__ __forceinline__ void Run() {
    if (!StartTile()) return;
    if (group_ == Shape::kConsumers - 1) PassTurn();
    AwaitTurn();
    IssueScores();
    PassTurn();
    if (Shape::kQueriesInRegisters) ReleaseQueries();
    AwaitScores<0>();
    Weigh();
    Pack();

    bool accumulate = false;
    while (true) {
      const Tile& previous = *tile_;
      const Strip previous_rows = rows_;
      key_ += kBlockKeys;
      const bool new_tile = key_ >= end_key_;
      if (new_tile && !StartTile()) {
        const FinishedRows<T> finished = Finish(previous, previous_rows);
        IssueOutput(accumulate);
        AwaitOutput();
        finished.Store(params_.args, output_, params_.alarm);
        return;
      }

      AwaitTurn();
      IssueScores();
      IssueOutput(accumulate);
      PassTurn();

      FinishedRows<T> finished;
      if (new_tile) {
        if (Shape::kQueriesInRegisters) ReleaseQueries();
        finished = Finish(previous, previous_rows);
      }
      AwaitScores<1>();
      const bool moved = Weigh();
      AwaitOutput();
      if (new_tile) {
        finished.Store(params_.args, output_, params_.alarm);
        shared_.ReleaseTile((next_tile_.stage + kTileStages - 2) % kTileStages);
      } else if (moved) {
        softmax_.Rescale(output_);
      }
      accumulate = !new_tile;
      Pack();
    }
  }

 private:
  using Queries = typename HopperShared<Shape>::Queries;
  using Keys = typename HopperShared<Shape>::Keys;
  using Values = typename HopperShared<Shape>::Values;
  static constexpr int kBlockKeys = Shape::kBlockKeys;
  static constexpr int kDimSteps = Shape::kHeadDim / 16;
  static constexpr int kKeySteps = kBlockKeys / 16;

  __device__ __forceinline__ void AwaitTurn() const { BarSync(1 + group_, 2 * kWarpgroupThreads); }

  __device__ __forceinline__ void PassTurn() const {
    BarArrive(group_ + 1 == Shape::kConsumers ? 1 : 2 + group_, 2 * kWarpgroupThreads);
  }

  // A stage is refilled by every block of the cluster, so each must hear that it is free.
  __device__ __forceinline__ void Release(Mbarrier& empty) const {
    const int lane = threadIdx.x % 32;
    if (lane < params_.cluster_size) empty.ArriveInBlock(lane);
  }

  // Must follow a product with the queries: an arrival can overtake an `ldmatrix` still in flight.
  __device__ __forceinline__ void ReleaseQueries() const {
    if (threadIdx.x % 32 == 0) shared_.q_ring.empty[group_].Arrive();
  }

  __device__ __forceinline__ bool StartTile() {
    if (!shared_.AwaitTile(next_tile_)) return false;
    tile_ = &shared_.tiles[next_tile_.stage].tile;
    shared_.q_ring.full[group_].Wait(next_tile_.stage % 2);
    next_tile_.Advance(kTileStages);
    if constexpr (Shape::kQueriesInRegisters) LoadQueries();
    key_ = Uniform(tile_->keys.begin);
    end_key_ = Uniform(tile_->keys.end);
    rows_ = params_.schedule.StripOf(*tile_, ClusterRank() * Shape::kConsumers + group_);
    rows_.first_query += first_row_;
    common_ = CommonKeys(params_.args, tile_->sequence, rows_.first_query, rows_.first_query + 15);
    common_ = {Uniform(common_.begin), Uniform(common_.end)};
    return true;
  }

  __device__ __forceinline__ void LoadQueries() {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < kDimSteps; ++step) {
      const int swizzled = (step % 4 * 2 + lane / 16) ^ lane % 8;
      LdMatrix(queries_[step],
               SharedAddress(&shared_.q[group_].rows[step / 4][first_row_ + lane % 16][swizzled]));
    }
  }

  __device__ __forceinline__ void IssueScores() {
    uint64_t q = WgmmaDescriptor(SharedAddress(&shared_.q[group_]));
    asm volatile("" : "+l"(q));  // Or every step's descriptor is kept in registers for good.
    const uint64_t k = WgmmaDescriptor(SharedAddress(&shared_.k[k_cursor_.stage]));
    shared_.k_ring.full[k_cursor_.stage].Wait(k_cursor_.parity);
    WgmmaFence();
#pragma unroll
    for (int step = 0; step < kDimSteps; ++step) {
      const uint64_t k_step = AdvanceDescriptor(k, Keys::ColumnOffset(16 * step));
      if constexpr (Shape::kQueriesInRegisters) {
        Wgmma<T>(scores_, queries_[step], k_step, step > 0);
      } else {
        Wgmma<T>(scores_, AdvanceDescriptor(q, Queries::ColumnOffset(16 * step)), k_step, step > 0);
      }
    }
    WgmmaCommit();
  }

  template <int kLaterProducts>
  __device__ __forceinline__ void AwaitScores() {
    WgmmaWait<kLaterProducts>();
    PinRegisters(scores_);
    Release(shared_.k_ring.empty[k_cursor_.stage]);
    k_cursor_.Advance(Shape::kStages);
    if (!Shape::kQueriesInRegisters && key_ + kBlockKeys >= end_key_) ReleaseQueries();
  }

  __device__ __forceinline__ bool Weigh() {
    if constexpr (kScored) {
      if (!params_.folds_scale) ScoreProducts(scores_, params_.args, *tile_, rows_, key_);
    }
    HideInvisible(scores_, params_.args, tile_->sequence, rows_.first_query, key_, common_);
    const bool moved = softmax_.Prepare(scores_, params_.temperature);
    softmax_.Weigh(scores_, params_.temperature);
    PinRegisters(scores_);
    return moved;
  }

  __device__ __forceinline__ void Pack() {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) PackWeights<T>(weights_[step], scores_ + 8 * step);
  }

  __device__ __forceinline__ void IssueOutput(bool accumulate) {
    const uint64_t v =
        WgmmaDescriptor(SharedAddress(&shared_.v[v_cursor_.stage]), Values::kBoxBytes);
    shared_.v_ring.full[v_cursor_.stage].Wait(v_cursor_.parity);
    PinRegisters(output_);
    WgmmaFence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      Wgmma<T, true>(output_, weights_[step], AdvanceDescriptor(v, 16 * step * kSwizzleBytes),
                     accumulate || step > 0);
    }
    WgmmaCommit();
  }

  __device__ __forceinline__ void AwaitOutput() {
    WgmmaWait<0>();
    PinRegisters(output_);
    PinRegisters(scores_);
    Release(shared_.v_ring.empty[v_cursor_.stage]);
    v_cursor_.Advance(Shape::kStages);
  }

  __device__ __forceinline__ FinishedRows<T> Finish(const Tile& tile, Strip rows) {
    const float sink = kScored ? params_.args.sinks.At(rows.head) : attention::kNoScore;
    const FinishedRows<T> finished(params_.args, tile, rows, softmax_, params_.temperature, sink,
                                   /*value_scale=*/1);
    softmax_ = {};
    return finished;
  }

  const HopperParams& params_;
  HopperShared<Shape>& shared_;
  const int group_;
  const int first_row_;  // Of this warp, within the strip.

  RingCursor next_tile_;
  RingCursor k_cursor_, v_cursor_;

  const Tile* tile_;
  Strip rows_;
  attention::KeyRange common_;
  int key_;
  int end_key_;

  RunningSoftmax softmax_;
  uint32_t queries_[kDimSteps][4];
  // Left undefined, the accumulators make CUDA 12.4 serialize `wgmma`.
  float scores_[kBlockKeys / 2] = {};
  uint32_t weights_[kKeySteps][4];
  float output_[Shape::kValueDim / 2] = {};
};

}  // namespace infini::ops::gpu::prefill
