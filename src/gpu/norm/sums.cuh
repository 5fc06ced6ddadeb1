#pragma once

// The sums behind a norm: over a vector, over a thread's vectors, and over a row's group of
// threads.

#include "gpu/base/reduce.cuh"
#include "gpu/base/row_grid.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/norm/moments.h"

namespace infini::ops::gpu::norm {

template <typename T, int kSize>
__device__ __forceinline__ RowSums SumOverVector(const Vector<T, kSize>& vector, float pivot) {
  float x[kSize];
  vector.ToFloats(x);
  RowSums sums;
#pragma unroll
  for (const float element : x) {
    const float deviation = element - pivot;
    sums.values += deviation;
    sums.squares = fmaf(deviation, deviation, sums.squares);
  }
  return sums;
}

// Adds in blocks, so that an outlier swallows the small terms of its own block only.
class LongSums {
 public:
  __device__ __forceinline__ explicit LongSums(const RowSums& start) : total_(start) {}

  __device__ __forceinline__ void Add(const RowSums& terms) {
    block_ += terms;
    if (++count_ % kTermsPerBlock != 0) return;
    total_ += block_;
    block_ = {};
  }

  __device__ __forceinline__ RowSums Total() const { return RowSums(total_) += block_; }

 private:
  static constexpr unsigned kTermsPerBlock = 64;

  RowSums total_, block_;
  unsigned count_ = 0;
};

// The sum of each warp of each group. Using it again takes a barrier in between.
struct alignas(16) WarpSums {
  static constexpr int kWarps = kMaxBlockThreads / kWarpSize;

  float of_group[kSharedBlockThreads / kWarpSize][kWarps];
};

// Replaces each of `values` by its sum. All share one barrier.
template <int kFold, int kCount>
__device__ __forceinline__ void SumOverGroup(float (&values)[kCount], WarpSums (&sums)[kCount]) {
  if (kFold == 1 && blockDim.x <= kWarpSize) {
#pragma unroll
    for (float& value : values) value = GroupReduce(value, static_cast<int>(blockDim.x), Sum{});
    return;
  }
  constexpr int kLanes = kWarpSize / kFold;
  const unsigned warps = blockDim.x / kLanes;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float* const of_warp = sums[i].of_group[threadIdx.y];
    if (threadIdx.x >= warps && threadIdx.x < WarpSums::kWarps) of_warp[threadIdx.x] = 0;
    const float sum = WarpReduce<kLanes>(values[i], Sum{});
    if (threadIdx.x % kLanes == 0) of_warp[threadIdx.x / kLanes] = sum;
    values[i] = 0;
  }
  __syncthreads();
  // Reading them all is quicker than a second round of shuffles.
#pragma unroll 1
  for (unsigned first = 0; first < warps; first += 8) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float* const eight = sums[i].of_group[threadIdx.y] + first;
      const auto a = Vector<float, 4>::Load(eight), b = Vector<float, 4>::Load(eight + 4);
      values[i] += ((a[0] + a[1]) + (a[2] + a[3])) + ((b[0] + b[1]) + (b[2] + b[3]));
    }
  }
}

// With one `WarpSums` it sums only the squares, and gives 0 for `values`.
template <int kFold, int kCount>
__device__ __forceinline__ RowSums SumOverGroup(const RowSums& own, WarpSums (&sums)[kCount]) {
  float totals[kCount] = {own.squares};
  if constexpr (kCount == 2) totals[1] = own.values;
  SumOverGroup<kFold>(totals, sums);
  return {kCount == 2 ? totals[kCount - 1] : 0, totals[0]};
}

}  // namespace infini::ops::gpu::norm
