#pragma once

// The sums of the streaming product's consumer warpgroup, from `wgmma` to `out`.

#include <cstdint>
#include <type_traits>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/sm90/streaming/problem.cuh"

namespace infini::ops::gpu::streaming {

// Where this thread's sum `i` of a panel belongs.
__device__ __forceinline__ int RowOf(int i) {
  return static_cast<int>(threadIdx.x / 32 * 16) + AccumulatorRow(i);
}
__device__ __forceinline__ int TokenOf(int i) { return AccumulatorColumn(i); }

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
  // scaled before it is added.
  __device__ __forceinline__ void Start(const Problem& problem, int tile) {
    if constexpr (!kIsScaled) {
      if (problem.args.epilogue.addend.data == nullptr) return;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          of_[panel][i] = FinishSum<Input>(problem.args, PlaceOf(problem, tile, panel, i), 0);
        }
      }
    }
  }

  // The product of `count` k-tiles of a stage, from `first` on. `wgmma` reads 64 rows however short
  // the panel, and the surplus only reaches sums that nobody stores.
  __device__ __forceinline__ static Sums Multiply(const Plan& plan, uint32_t stage, int first,
                                                  int count) {
    Sums sums;
    const uint64_t start = WgmmaDescriptor(stage);
    uint64_t weights = AdvanceDescriptor(start, first * plan.panel_rows * kSwizzleBytes);
    uint64_t input =
        AdvanceDescriptor(start, kPanels * plan.panel_bytes() + first * kTokens * kSwizzleBytes);
    sums.Pin();
#pragma unroll 1
    do {
      WgmmaFence();
#pragma unroll
      for (int bytes = 0; bytes < kSwizzleBytes; bytes += kWgmmaDepthBytes) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          Wgmma<Input>(sums.of_[panel],
                       AdvanceDescriptor(weights, panel * plan.panel_bytes() + bytes),
                       AdvanceDescriptor(input, bytes), /*accumulate=*/true);
        }
      }
      WgmmaCommit();
      weights = AdvanceDescriptor(weights, plan.panel_rows * kSwizzleBytes);
      input = AdvanceDescriptor(input, kTokens * kSwizzleBytes);
    } while (--count > 0);
    WgmmaWait<0>();
    sums.Pin();
    return sums;
  }

  __device__ __forceinline__ void Add(const Sums& other) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) of_[panel][i] += other.of_[panel][i];
    }
  }

  __device__ __forceinline__ void Store(const Problem& problem, int tile) const {
    if constexpr (kIsScaled) {
      if (problem.args.dtype == DataType::kFloat16) return StoreScaled<Half>(problem, tile);
      StoreScaled<BFloat16>(problem, tile);
    } else if (kPanels == 2 && problem.args.epilogue.is_gated) {
      StorePanel(problem, problem.FirstRow(tile, 0), [&](int i) {
        return FusedGate(problem.args.epilogue, FromFloat<Input>(of_[0][i]),
                         FromFloat<Input>(of_[kPanels - 1][i]));
      });
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        StorePanel(problem, problem.FirstRow(tile, panel),
                   [&](int i) { return FromFloat<Input>(of_[panel][i]); });
      }
    }
  }

  // For a tile whose sum a cluster shares. Each warp's rows are finished by one of its blocks,
  // which adds the parts in order.
  __device__ __forceinline__ void StoreAcrossCluster(const Problem& problem) {
    auto* const own = DynamicSharedMemory<Quad>() + threadIdx.x;
    BarSync(1, kConsumerThreads);  // Every warp is done with the ring.
#pragma unroll
    for (int i = 0; i < kPanels * kQuads; ++i) own[i * kConsumerThreads] = QuadAt(i);
    HardwareCluster::Sync();
    if (UniformWarpIndex() % problem.plan.cluster_size == HardwareCluster::Rank()) {
      *this = {};
#pragma unroll 2
      for (int rank = 0; rank < problem.plan.cluster_size; ++rank) {
        Sums part;
#pragma unroll
        for (int i = 0; i < kPanels * kQuads; ++i) {
          part.QuadAt(i) = HardwareCluster::Read(rank, own[i * kConsumerThreads]);
        }
        Add(part);
      }
      Store(problem, FirstTile());
    }
    HardwareCluster::Arrive();
    HardwareCluster::Wait();
  }

 private:
  using Sum = SumOf<Input>;
  using Quad = std::conditional_t<std::is_same_v<Sum, float>, float4, int4>;
  static constexpr bool kIsScaled = sizeof(Input) == 1;
  static constexpr int kCount = kTokens / 2;
  static constexpr int kQuads = kCount / 4;

  __device__ __forceinline__ void Pin() {
#pragma unroll
    for (auto& panel : of_) PinRegisters(panel);
  }

  __device__ __forceinline__ Quad& QuadAt(int i) {
    return reinterpret_cast<Quad*>(of_[i / kQuads])[i % kQuads];
  }

  // A place outside the problem becomes its edge, so that no load waits on a branch.
  __device__ __forceinline__ static Place PlaceOf(const Problem& problem, int tile, int panel,
                                                  int i) {
    return {0, min(TokenOf(i), static_cast<int>(problem.args.m) - 1),
            min(problem.FirstRow(tile, panel) + RowOf(i), static_cast<int>(problem.args.n) - 1)};
  }

  // All scales and addends are loaded before the first store, past which no load may move.
  template <typename T>
  __device__ __forceinline__ void StoreScaled(const Problem& problem, int tile) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      float finished[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Place at = PlaceOf(problem, tile, panel, i);
        finished[i] = FinishSum<T>(problem.args, at, ApplyScales(problem.args, at, of_[panel][i]));
      }
      StorePanel(problem, problem.FirstRow(tile, panel),
                 [&](int i) { return FromFloat<T>(finished[i]); });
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

  alignas(Quad) Sum of_[kPanels][kCount] = {};
};

}  // namespace infini::ops::gpu::streaming
