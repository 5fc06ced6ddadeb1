#pragma once

// The sums of the streaming product's consumer warpgroup, from `wgmma` to `out`.

#include <cstdint>
#include <utility>

#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/sm90/cluster_sums.cuh"
#include "gpu/product/sm90/streaming/problem.cuh"
#include "gpu/product/sm90/streaming/scales.cuh"

namespace infini::ops::gpu::streaming {

// Given an `if`, the compiler branches around every store and recomputes its address inside.
__device__ __forceinline__ void StoreIf(bool condition, void* address, uint16_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(
                   static_cast<int>(condition)),
               "l"(address), "h"(bits)
               : "memory");
}

// One thread's sums of a tile. `Input` is the factors' type, and also the output's if it has 16
// bits.
template <typename Input, int kTokens, int kPanels>
class Sums {
 public:
  // Starting from the addend hides its loads behind the first weights. 8-bit factors' sums must be
  // scaled before it is added, so it waits in registers.
  __device__ __forceinline__ void Start(const Problem& problem, int tile, bool is_first_part) {
    if constexpr (kIsScaled) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        finish_[panel].Load(problem, problem.FirstRow(tile, panel));
      }
    } else if (is_first_part && problem.args.epilogue.addend.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          of_[panel * kCount + i] =
              FinishSum<Input>(problem.args, PlaceOf(problem, tile, panel, i), 0);
        }
      }
    }
  }

  // Adds the product of a stage's first `k_tiles`, and calls `release()` once it is done with them.
  template <typename Release>
  __device__ __forceinline__ void AddStage(const Problem& problem, RingCursor cursor, int k_tiles,
                                           Release release) {
    const Plan& plan = problem.plan;
    Operands operands(plan, cursor);
    if constexpr (kIsFp8<Input>) {
      constexpr int kInFlight = Fp8KTilesInFlight(kTokens, kPanels);
      constexpr auto kParts = std::make_integer_sequence<int, kInFlight * kPanels>();
      const auto* scales = KTileScales<kTokens, kPanels>::Of(plan, cursor);
#pragma unroll 1
      do {
        if (problem.has_depth_scales) {
          AddParts</*kHasScales=*/true>(plan, operands, scales, kParts);
        } else {
          AddParts</*kHasScales=*/false>(plan, operands, scales, kParts);
        }
        scales += kInFlight;
      } while ((k_tiles -= kInFlight) > 0);
      release();
    } else {
      Sum parts[kPanels][kCount] = {};
      Multiply(parts, plan, operands, k_tiles);
      release();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) of_[panel * kCount + i] += parts[panel][i];
      }
    }
  }

  __device__ __forceinline__ void Store(const Problem& problem, int tile) const {
    if constexpr (kIsScaled) {
      if (problem.args.dtype == DataType::kFloat16) return StoreScaled<Half>(problem, tile);
      StoreScaled<BFloat16>(problem, tile);
    } else if (kPanels == 2 && problem.args.epilogue.is_gated) {
      StorePanel(problem, problem.FirstRow(tile, 0), [&](int i) {
        return FusedGate(problem.args.epilogue, FromFloat<Input>(of_[i]),
                         FromFloat<Input>(of_[(kPanels - 1) * kCount + i]));
      });
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        StorePanel(problem, problem.FirstRow(tile, panel),
                   [&](int i) { return FromFloat<Input>(of_[panel * kCount + i]); });
      }
    }
  }

  // For a tile whose sum a cluster shares.
  __device__ __forceinline__ void StoreAcrossCluster(const Problem& problem) {
    const int blocks = problem.plan.cluster_size;
    if (TotalAcrossCluster<kConsumerThreads>(of_, DynamicSharedMemory<char>(), blocks)) {
      Store(problem, FirstTile());
    }
    LeaveCluster();
  }

 private:
  using Sum = SumOf<Input>;
  static constexpr bool kIsScaled = sizeof(Input) == 1;
  static constexpr int kCount = kTokens / 2;

  // One k-tile of a stage. `wgmma` reads 64 rows however short the panel, and the surplus only
  // reaches sums that nobody stores.
  struct Operands {
    __device__ __forceinline__ Operands(const Plan& plan, RingCursor cursor)
        : weights(WgmmaDescriptor(StageAddress(plan, cursor))),
          input(AdvanceDescriptor(weights, kPanels * plan.panel_bytes())) {}

    __device__ __forceinline__ void Multiply(Sum (&sums)[kCount], const Plan& plan, int panel,
                                             int bytes, bool accumulate) const {
      Wgmma<Input>(sums, AdvanceDescriptor(weights, panel * plan.panel_bytes() + bytes),
                   AdvanceDescriptor(input, bytes), accumulate);
    }

    __device__ __forceinline__ void Advance(const Plan& plan) {
      weights = AdvanceDescriptor(weights, plan.panel_rows * kSwizzleBytes);
      input = AdvanceDescriptor(input, kTokens * kSwizzleBytes);
    }

    uint64_t weights;
    uint64_t input;
  };

  __device__ __forceinline__ static void Multiply(Sum (&parts)[kPanels][kCount], const Plan& plan,
                                                  Operands& operands, int k_tiles) {
#pragma unroll
    for (auto& part : parts) PinRegisters(part);
#pragma unroll 1
    do {
      WgmmaFence();
#pragma unroll
      for (int bytes = 0; bytes < kSwizzleBytes; bytes += kWgmmaDepthBytes) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          operands.Multiply(parts[panel], plan, panel, bytes, /*accumulate=*/true);
        }
      }
      WgmmaCommit();
      operands.Advance(plan);
    } while (--k_tiles > 0);
    WgmmaWait<0>();
#pragma unroll
    for (auto& part : parts) PinRegisters(part);
  }

  // A part is one panel of one k-tile. All are started, and then each is added as it ends.
  template <bool kHasScales, int... kParts>
  __device__ __forceinline__ void AddParts(const Plan& plan, Operands& operands,
                                           const KTileScales<kTokens, kPanels>* scales,
                                           std::integer_sequence<int, kParts...>) {
    constexpr int kAll = sizeof...(kParts);
    float parts[kAll][kCount];
    WgmmaFence();
#pragma unroll
    for (int part = 0; part < kAll; ++part) {
#pragma unroll
      for (int bytes = 0; bytes < kSwizzleBytes; bytes += kWgmmaDepthBytes) {
        operands.Multiply(parts[part], plan, part % kPanels, bytes, /*accumulate=*/bytes > 0);
      }
      WgmmaCommit();
      if (part % kPanels == kPanels - 1) operands.Advance(plan);
    }
    LineScales<kTokens> held[kAll];
#pragma unroll
    for (int part = 0; kHasScales && part < kAll; ++part) {
      const auto& of_k_tile = scales[part / kPanels];
      held[part].Load([&](int row) { return of_k_tile.rows[part % kPanels][WarpRow() + row]; },
                      [&](int token) { return of_k_tile.tokens[token]; });
    }
    const auto add = [&](int part) {
      PinRegisters(parts[part]);
      float* const sums = of_ + part % kPanels * kCount;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[i] =
            kHasScales ? held[part].Add(i, parts[part][i], sums[i]) : sums[i] + parts[part][i];
      }
      PinRegisters(of_);
    };
    ((WgmmaWait<kAll - 1 - kParts>(), add(kParts)), ...);
  }

  // A place outside the problem becomes its edge, so that no load waits on a branch.
  __device__ __forceinline__ static Place PlaceOf(const Problem& problem, int tile, int panel,
                                                  int i) {
    return {0, min(TokenOf(i), static_cast<int>(problem.args.m) - 1),
            min(problem.FirstRow(tile, panel) + RowOf(i), static_cast<int>(problem.args.n) - 1)};
  }

  template <typename T>
  __device__ __forceinline__ void StoreScaled(const Problem& problem, int tile) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      StorePanel(problem, problem.FirstRow(tile, panel), [&](int i) {
        return finish_[panel].template Apply<T>(i, of_[panel * kCount + i]);
      });
    }
  }

  // Stores the 16-bit `value(i)` for each of this thread's sums in a panel.
  template <typename Value>
  __device__ __forceinline__ static void StorePanel(const Problem& problem, int first_column,
                                                    Value value) {
    const MatrixView& out = problem.args.out;
    const int rows = min(problem.plan.panel_rows, problem.columns - first_column);
    const int tokens = static_cast<int>(problem.args.m);
    uint16_t* pair = out.At<uint16_t>(0, TokenOf(0), 0) + first_column + RowOf(0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      StoreIf(RowOf(i) < rows && TokenOf(i) < tokens,
              pair + i % 2 * out.row_stride + AccumulatorRowStep(i), value(i).bits);
      if (i % 4 == 3) pair += 8 * out.row_stride;
    }
  }

  Sum of_[kPanels * kCount] = {};
  PanelFinish<kTokens> finish_[kPanels];  // Unused for 16-bit factors.
};

}  // namespace infini::ops::gpu::streaming
