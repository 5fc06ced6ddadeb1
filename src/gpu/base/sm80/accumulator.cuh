#pragma once

// Where a thread's accumulators lie in the result of `mma.sync` or `wgmma`. A warp holds 16 rows as
// tiles of 8 columns side by side, and a thread has four sums in each tile: two neighbouring
// columns, in two rows that are 8 apart. In a warpgroup, warp `w` has the rows from `16 * w` on.

namespace infini::ops::gpu {

__device__ __forceinline__ int Lane() { return static_cast<int>(threadIdx.x % 32); }

// Of accumulator `i`, counted from that of accumulator 0. These are constants in an unrolled loop.
__device__ constexpr int AccumulatorRowStep(int i) { return i / 2 % 2 * 8; }
__device__ constexpr int AccumulatorColumnStep(int i) { return i / 4 * 8 + i % 2; }

// Of accumulator `i`, within the warp's rows.
__device__ __forceinline__ int AccumulatorRow(int i) { return Lane() / 4 + AccumulatorRowStep(i); }
__device__ __forceinline__ int AccumulatorColumn(int i) {
  return Lane() % 4 * 2 + AccumulatorColumnStep(i);
}

}  // namespace infini::ops::gpu
