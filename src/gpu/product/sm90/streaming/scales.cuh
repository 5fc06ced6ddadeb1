#pragma once

// The scales and bias of the streaming product's 8-bit forms. None is loaded when it is needed,
// since a miss at the end of a block would leave the memory idle for a microsecond.

#include <cstdint>

#include "gpu/product/sm90/streaming/problem.cuh"
#include "gpu/product/sm90/thread_scales.cuh"

namespace infini::ops::gpu::streaming {

// The scales of one fp8 k-tile, for each row of weights and each token, whatever shape they came
// in.
template <int kTokens, int kPanels>
struct alignas(16) KTileScales {
  static_assert(FactorScales::kBlock == kSwizzleBytes);

  // Those of a stage's first k-tile.
  __device__ static KTileScales* Of(const Plan& plan, RingCursor cursor) {
    return reinterpret_cast<KTileScales*>(DynamicSharedMemory<char>() + plan.ring_bytes()) +
           cursor.stage * plan.step_k_tiles;
  }

  float rows[kPanels][Plan::kMaxPanelRows];
  float tokens[kTokens];
};

// One warp copies them into the ring, since TMA cannot follow every stride. It has about 200 cycles
// for a k-tile, so it works out its addresses once for each tile.
template <int kTokens, int kPanels>
class ScaleProducer {
 public:
  __device__ __forceinline__ explicit ScaleProducer(const Problem& problem) : problem_(problem) {}

  __device__ __forceinline__ void Run(Barriers& barriers) {
    const Plan& plan = problem_.plan;
    const Steps steps(problem_);
    const uint32_t first_stage = Uniform(static_cast<int>(SharedAddress(Scales::Of(plan, {}))));
    RingCursor cursor;
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      const int token = i * 32 + Lane();
      of_tokens_[i] = token < problem_.args.m ? a_.AddressOf(0, token) : nullptr;
    }
    for (int tile = FirstTile(); tile < plan.tiles; tile += plan.clusters) {
      FindRows(tile);
      if (tile == FirstTile()) {
        PrefetchFrom(steps.first * plan.step_k_tiles);
        WaitForPreviousKernel();
      }
      for (int step = 0; step < steps.count() + steps.has_tail; ++step) {
        const bool is_tail = step == steps.count();
        barriers.empty[cursor.stage].Wait(cursor.parity ^ 1);
        Copy(first_stage + cursor.stage * plan.step_k_tiles * sizeof(Scales),
             is_tail ? problem_.k_tiles : (steps.first + step) * plan.step_k_tiles,
             is_tail ? plan.least_k_tiles : plan.step_k_tiles);
        barriers.full[cursor.stage].ArriveAfterCpAsync();
        cursor.Advance(plan.stages);
      }
    }
    CpAsyncCommit();
    CpAsyncWait<0>();
  }

 private:
  using Scales = KTileScales<kTokens, kPanels>;
  // A lane copies every 32nd scale.
  static constexpr int kRowCopies = kPanels * Plan::kMaxPanelRows / 32;
  static constexpr int kTokenCopies = (kTokens + 31) / 32;

  __device__ __forceinline__ void FindRows(int tile) {
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      const int within = (i * 32 + Lane()) % Plan::kMaxPanelRows;
      const int row = problem_.FirstRow(tile, i * 32 / Plan::kMaxPanelRows) + within;
      const bool is_used = within < problem_.plan.panel_rows && row < problem_.columns;
      of_rows_[i] = is_used ? b_.AddressOf(0, row) : nullptr;
    }
  }

  // Each block takes one k-tile of the tokens', since the L2 serves requests for one line one at a
  // time.
  __device__ __forceinline__ void PrefetchFrom(int k_tile) const {
#pragma unroll
    for (const float* scale : of_rows_) {
      const int ahead = k_tile + Lane();  // Neighbouring rows mostly share their scales.
      if (scale != nullptr && ahead < k_tiles_) Prefetch(scale + ahead * b_.depth_stride);
    }
    k_tile += FirstTile();
#pragma unroll
    for (const float* scale : of_tokens_) {
      if (scale != nullptr && k_tile < k_tiles_) Prefetch(scale + k_tile * a_.depth_stride);
    }
  }

  // Those past the end of the sum become zeros, as their factors do.
  __device__ __forceinline__ void Copy(uint32_t stage, int first, int count) const {
    uint32_t place = stage + Lane() * sizeof(float);
    std::int64_t a_offset = first * a_.depth_stride, b_offset = first * b_.depth_stride;
#pragma unroll 1
    for (int k_tile = first; k_tile < first + count; ++k_tile) {
      const auto copy = [&](int i, const float* scale, std::int64_t offset) {
        if (scale != nullptr)
          CpAsync4(place + i * 32 * sizeof(float), scale + offset, k_tile < k_tiles_);
      };
#pragma unroll
      for (int i = 0; i < kRowCopies; ++i) copy(i, of_rows_[i], b_offset);
#pragma unroll
      for (int i = 0; i < kTokenCopies; ++i) copy(kRowCopies + i, of_tokens_[i], a_offset);
      place += sizeof(Scales);
      a_offset += a_.depth_stride;
      b_offset += b_.depth_stride;
    }
  }

  const Problem& problem_;
  const FactorScales& a_ = problem_.args.a.scales;
  const FactorScales& b_ = problem_.args.b.scales;
  const int k_tiles_ = problem_.k_tiles + problem_.has_tail;
  const float* of_rows_[kRowCopies];  // At the start of the sum, or null if nobody needs them.
  const float* of_tokens_[kTokenCopies];
};

// What finishes one thread's sums in a panel: the bias, and the scales unless they came in the
// ring.
template <int kTokens>
class PanelFinish {
 public:
  __device__ __forceinline__ void Load(const Problem& problem, int first_row) {
    const Product::Args& args = problem.args;
    const auto column_of = [&](int row) {
      return min(first_row + WarpRow() + row, problem.columns - 1);
    };
    if (problem.has_depth_scales) {
      const auto one = [](int) { return 1.0f; };
      scales_.Load(one, one);
    } else {
      const int last_token = static_cast<int>(args.m) - 1;
      scales_.Load([&](int row) { return args.b.scales.At(0, column_of(row)); },
                   [&](int token) { return args.a.scales.At(0, min(token, last_token)); });
    }
    if (args.epilogue.addend.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      bias_[i] = *args.epilogue.addend.At<const uint16_t>(0, 0, column_of(AccumulatorRow(2 * i)));
    }
  }

  template <typename T, typename Sum>
  __device__ __forceinline__ T Apply(int i, Sum sum) const {
    const float bias = ToFloat(T{bias_[i / 2 % 2]});
    return FromFloat<T>(scales_.Add(i, static_cast<float>(sum), bias));
  }

 private:
  LineScales<kTokens> scales_;
  uint16_t bias_[2] = {};
};

}  // namespace infini::ops::gpu::streaming
