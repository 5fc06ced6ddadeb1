#pragma once

// What the warps of the streaming product share: its parameters and its ring.

#include <cstdint>
#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm90/cluster.cuh"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/product/sm90/streaming/plan.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu::streaming {

inline constexpr int kConsumerWarps = 4;
inline constexpr int kConsumerThreads = kConsumerWarps * 32;

// fp8's scales may pass through the ring, and have a producer warp of their own.
template <typename Input>
inline constexpr bool kIsFp8 = std::is_same_v<Input, Float8E4M3>;
template <typename Input>
inline constexpr int kThreads = kConsumerThreads + (kIsFp8<Input> ? 64 : 32);

// Both maps are [k-tile, row, 128 bytes], so one copy brings all the k-tiles of a step.
struct Maps {
  CUtensorMap weights;
  CUtensorMap input;
};

struct Problem {
  Maps whole;
  Maps tail;  // The terms past the last whole k-tile. They are a step after the cluster's last.
  Plan plan;
  bool has_tail;
  bool has_depth_scales;  // They change along the sum, which only fp8's can.
  int columns;            // Of `out`.
  int k_tiles;            // Not counting the tail.
  int all_steps;          // Likewise.
  Product::Args args;

  __device__ int FirstRow(int tile, int panel) const {
    return args.epilogue.is_gated ? tile * plan.panel_rows + panel * columns
                                  : (tile * plan.panels + panel) * plan.panel_rows;
  }
};

template <typename Input>
__device__ __forceinline__ bool HasScaleRing(const Problem& problem) {
  return kIsFp8<Input> && problem.has_depth_scales;
}

__device__ __forceinline__ int FirstTile() { return HardwareCluster::Index(); }

// This block's part of every sum.
struct Steps {
  __device__ explicit Steps(const Problem& problem)
      : first(HardwareCluster::Rank() * problem.plan.steps),
        end(min(first + problem.plan.steps, problem.all_steps)),
        has_tail(problem.has_tail && HardwareCluster::Rank() + 1 == problem.plan.cluster_size) {}

  __device__ int count() const { return max(end - first, 0); }

  int first;
  int end;
  bool has_tail;
};

// The first of a consumer warp's rows in a panel, and where a thread's sum `i` belongs.
__device__ __forceinline__ int WarpRow() { return static_cast<int>(threadIdx.x / 32 * 16); }
__device__ __forceinline__ int RowOf(int i) { return WarpRow() + AccumulatorRow(i); }
__device__ __forceinline__ int TokenOf(int i) { return AccumulatorColumn(i); }

using Barriers = RingBarriers<Plan::kMaxStages>;

// A stage holds the panels, then the input, each k-tile after k-tile.
__device__ __forceinline__ uint32_t StageAddress(const Plan& plan, RingCursor cursor) {
  return RoundUp<uint32_t>(SharedAddress(DynamicSharedMemory<char>()), kSwizzleAlignment) +
         cursor.stage * plan.stage_bytes();
}

}  // namespace infini::ops::gpu::streaming
