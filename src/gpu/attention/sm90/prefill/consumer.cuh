#pragma once

// A warpgroup of the Hopper prefill kernel that computes one strip of every tile.
//
// A step issues the scores of one block of keys and the output of the block before, and weighs the
// scores while the latter runs. The steps run on across tiles, so the tensor cores drain only
// before a tile in which the strip is idle. Warpgroups take turns to issue, which puts one's
// softmax beside another's products.

#include <cstdint>

#include "gpu/attention/sm80/tile/score.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/attention/sm90/prefill/epilogue.cuh"
#include "gpu/attention/sm90/prefill/pipeline.cuh"
#include "gpu/base/sm90/wgmma.cuh"

namespace infini::ops::gpu::prefill {

struct HopperMath : AttentionMath {
  // One instruction, where `tanhf` would take longer than both products.
  __device__ __forceinline__ static float Tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

// Two bf16 times `factor`, as fp16. What overflows becomes NaN, so that its row is computed again.
__device__ __forceinline__ uint32_t NarrowToHalves(uint32_t pair, float factor) {
  uint32_t halves = PackPair<Half>(__uint_as_float(pair << 16) * factor,
                                   __uint_as_float(pair & 0xffff0000) * factor);
  asm("fma.rn.f16x2 %0, %0, %1, %0;" : "+r"(halves) : "r"(0));
  return halves;
}

template <typename Config>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const HopperParams& params, HopperShared<Config>& shared,
                                      int warp)
      : params_(params), shared_(shared), group_(warp / 4), first_row_(warp * 16) {}

  __device__ __forceinline__ void Run() {
    if (group_ == Config::kConsumers - 1) PassTurn();
    while (shared_.AwaitTile(next_tile_)) {
      const bool has_rows = HasRowsInNextTile();
      StartTile();
      if (has_rows) {
        RunTiles();
      } else {
        SkipTile();
      }
      shared_.ReleaseTile((next_tile_.stage + kTileStages - 1) % kTileStages);
    }
  }

 private:
  using Key = typename Config::Key;
  using Value = typename Config::Value;
  using Queries = typename HopperShared<Config>::Queries;
  using Keys = typename HopperShared<Config>::Keys;
  using Values = typename HopperShared<Config>::Values;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr int kStepDims = kWgmmaDepthBytes / sizeof(Key);
  static constexpr int kDimSteps = Config::kHeadDim / kStepDims;
  static constexpr int kKeySteps = kBlockKeys / 16;

  // Runs the tile that has started, and those after it in which this strip has rows.
  __device__ __forceinline__ void RunTiles() {
    PrepareRows();
    AwaitTurn();
    IssueScores();
    PassTurn();
    if (Config::kQueriesInRegisters) ReleaseQueries();
    AwaitScores<0>();
    Weigh();
    Pack();

    while (true) {
      bool accumulate = false;
      // Without `Uniform`, ptxas may take the whole loop to diverge, and spill.
      for (key_ += kBlockKeys; Uniform(key_ < end_key_) != 0; key_ += kBlockKeys) {
        IssueStep(accumulate);
        AwaitScores<1>();
        const bool moved = Weigh();
        AwaitOutput();
        if (moved) softmax_.Rescale(output_);
        Pack();
        accumulate = true;
      }

      // The last output of a tile goes with the first scores of the next.
      Epilogue<Config> epilogue(params_, *tile_, first_row_);
      const bool drains = !(shared_.AwaitTile(next_tile_) && HasRowsInNextTile());
      if (drains) {
        IssueOutput(accumulate);
        Finish(epilogue);
        AwaitOutput();
      } else {
        StartTile();
        PrepareRows();
        IssueStep(accumulate);
        if (Config::kQueriesInRegisters) ReleaseQueries();
        Finish(epilogue);
        AwaitScores<1>();
        Weigh();
        AwaitOutput();
      }
      epilogue.Store(output_);
      if (drains) return;
      shared_.ReleaseTile((next_tile_.stage + kTileStages - 2) % kTileStages);
      Pack();
    }
  }

  __device__ __forceinline__ void IssueStep(bool accumulate) {
    AwaitTurn();
    IssueScores();
    IssueOutput(accumulate);
    PassTurn();
  }

  // An idle strip still takes its turns, and releases each stage in its time.
  __device__ __forceinline__ void SkipTile() {
    ReleaseQueries();
#pragma unroll 1
    do {
      AwaitTurn();
      PassTurn();
      shared_.k_ring.full[k_cursor_.stage].Wait(k_cursor_.parity);
      ReleaseKeys();
      shared_.v_ring.full[v_cursor_.stage].Wait(v_cursor_.parity);
      ReleaseValues();
      key_ += kBlockKeys;
    } while (key_ < end_key_);
  }

  __device__ __forceinline__ void AwaitTurn() const { BarSync(1 + group_, 2 * kWarpgroupThreads); }

  __device__ __forceinline__ void PassTurn() const {
    BarArrive(group_ + 1 == Config::kConsumers ? 1 : 2 + group_, 2 * kWarpgroupThreads);
  }

  template <bool kIsWidened>
  __device__ __forceinline__ void Release(RingBarriers<Config::kStages>& ring, RingCursor& cursor) {
    const int lane = threadIdx.x % 32;
    if constexpr (kIsWidened) {
      if (lane == 0) ring.empty[cursor.stage].Arrive();
    } else {
      if (lane < params_.tiling.cluster_size()) ring.empty[cursor.stage].ArriveInBlock(lane);
    }
    cursor.Advance(Config::kStages);
  }

  __device__ __forceinline__ void ReleaseKeys() {
    Release<Config::kWidensKeys>(shared_.k_ring, k_cursor_);
  }

  __device__ __forceinline__ void ReleaseValues() {
    Release<Config::kWidensValues>(shared_.v_ring, v_cursor_);
  }

  // Must follow a product with the queries: an arrival can overtake an `ldmatrix` still in flight.
  __device__ __forceinline__ void ReleaseQueries() const {
    if (threadIdx.x % 32 == 0) shared_.q_ring.empty[group_].Arrive();
  }

  __device__ __forceinline__ bool HasRowsInNextTile() const {
    return group_ < Uniform(shared_.tiles[next_tile_.stage].tile.strips);
  }

  __device__ __forceinline__ void StartTile() {
    tile_ = &shared_.tiles[next_tile_.stage].tile;
    common_ = shared_.tiles[next_tile_.stage].common[first_row_ / 16];
    common_ = {Uniform(common_.begin), Uniform(common_.end)};
    shared_.q_ring.full[group_].Wait(next_tile_.stage % 2);
    next_tile_.Advance(kTileStages);
    key_ = Uniform(tile_->keys.begin);
    end_key_ = Uniform(tile_->keys.end);
  }

  __device__ __forceinline__ void PrepareRows() {
    LoadQueries();
    if constexpr (Config::kWidensValues) {
      scoring_ = tile_->scoring;
      scoring_.kind = static_cast<Scoring::Kind>(Uniform(static_cast<int>(scoring_.kind)));
    }
  }

  __device__ __forceinline__ uint32_t QueryAddress(int step) const {
    const int lane = threadIdx.x % 32;
    const int swizzled = (step % 4 * 2 + lane / 16) ^ lane % 8;
    return SharedAddress(
        &shared_.q[group_].rows[step / 4][first_row_ % kStripRows + lane % 16][swizzled]);
  }

  __device__ __forceinline__ void LoadQueries() {
    if constexpr (Config::kQueriesInRegisters) {
#pragma unroll
      for (int step = 0; step < kDimSteps; ++step) LdMatrix(queries_[step], QueryAddress(step));
    }
    if constexpr (Config::kWidensKeys) {
      if (params_.args.q_dtype != DataType::kBFloat16) return;
      const float factor = tile_->query_factor;
#pragma unroll
      for (int step = 0; step < kDimSteps; ++step) {
        if (!Config::kQueriesInRegisters) LdMatrix(queries_[step], QueryAddress(step));
#pragma unroll
        for (uint32_t& pair : queries_[step]) pair = NarrowToHalves(pair, factor);
        if (!Config::kQueriesInRegisters) StMatrix(QueryAddress(step), queries_[step]);
      }
      if (!Config::kQueriesInRegisters) FenceProxyAsync();  // Before `wgmma` reads them.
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
      const uint64_t k_step = AdvanceDescriptor(k, Keys::ColumnOffset(kStepDims * step));
      if constexpr (Config::kQueriesInRegisters) {
        Wgmma<Key>(scores_, queries_[step], k_step, step > 0);
      } else {
        Wgmma<Key>(scores_, AdvanceDescriptor(q, Queries::ColumnOffset(kStepDims * step)), k_step,
                   step > 0);
      }
    }
    WgmmaCommit();
  }

  template <int kLaterProducts>
  __device__ __forceinline__ void AwaitScores() {
    WgmmaWait<kLaterProducts>();
    PinRegisters(scores_);
    ReleaseKeys();
    if (!Config::kQueriesInRegisters && key_ + kBlockKeys >= end_key_) ReleaseQueries();
  }

  __device__ __forceinline__ bool IsInside(attention::KeyRange keys) const {
    return key_ >= keys.begin && key_ + kBlockKeys <= keys.end;
  }

  // Few blocks need to know which query and head a row has.
  __device__ __forceinline__ LaneRows Rows() const {
    return LaneRowsOf(params_.tiling, *tile_, first_row_);
  }

  __device__ __forceinline__ const Scoring& scoring() const {
    return Config::kWidensValues ? scoring_ : params_.scoring;
  }

  __device__ __forceinline__ void Score() {
    const Attention::Args& args = params_.args;
    if (scoring().kind == Scoring::Kind::kTanh) {
#pragma unroll
      for (float& score : scores_) score = HopperMath::Tanh(score * scoring().factor);
    } else if (scoring().kind == Scoring::Kind::kGeneral) {
      ScoreProducts<HopperMath>(scores_, args, tile_->sequence,
                                args.alibi_slopes.data != nullptr ? Rows() : LaneRows{}, key_,
                                scoring().factor);
    }
    if constexpr (Config::kTakesMasks) {
      if (args.mask.data != nullptr && Uniform(IsInside(tile_->unmasked)) == 0) {
        ApplyMask<Key>(scores_, args, tile_->sequence, Rows(), key_);
      }
    }
  }

  __device__ __forceinline__ bool Weigh() {
    if constexpr (Config::kScored) Score();
    if (!IsInside(common_)) {
      HideInvisible(scores_, params_.args, tile_->sequence, Rows(), key_, common_);
    }
    const Temperature temperature = scoring().temperature;
    const bool moved = softmax_.Prepare(scores_, temperature);
    softmax_.Weigh(scores_, temperature);
    PinRegisters(scores_);
    return moved;
  }

  __device__ __forceinline__ void Pack() {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      PackWeights<Value>(weights_[step], scores_ + 8 * step);
    }
  }

  __device__ __forceinline__ void IssueOutput(bool accumulate) {
    const uint64_t v =
        WgmmaDescriptor(SharedAddress(&shared_.v[v_cursor_.stage]), Values::kBoxBytes);
    shared_.v_ring.full[v_cursor_.stage].Wait(v_cursor_.parity);
    PinRegisters(output_);
    WgmmaFence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      Wgmma<Value, true>(output_, weights_[step], AdvanceDescriptor(v, 16 * step * kSwizzleBytes),
                         accumulate || step > 0);
    }
    WgmmaCommit();
  }

  __device__ __forceinline__ void AwaitOutput() {
    WgmmaWait<0>();
    PinRegisters(output_);
    PinRegisters(scores_);
    ReleaseValues();
  }

  __device__ __forceinline__ void Finish(Epilogue<Config>& epilogue) {
    epilogue.FinishSoftmax(softmax_);
    softmax_ = {};
  }

  const HopperParams& params_;
  HopperShared<Config>& shared_;
  const int group_;
  const int first_row_;  // Of this warp, within the block.

  RingCursor next_tile_;
  RingCursor k_cursor_, v_cursor_;

  const HopperTile* tile_;
  attention::KeyRange common_;
  int key_;
  int end_key_;
  Scoring scoring_;  // With an fp8 cache.

  RunningSoftmax softmax_;
  uint32_t queries_[kDimSteps][4];
  // Left undefined, the accumulators make CUDA 12.4 serialize `wgmma`.
  float scores_[kBlockKeys / 2] = {};
  uint32_t weights_[kKeySteps][4];
  float output_[Config::kValueDim / 2] = {};
};

}  // namespace infini::ops::gpu::prefill
