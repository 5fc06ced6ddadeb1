#pragma once

#include "gpu/base/reduce.cuh"

namespace infini::ops::gpu {

// The sum of `value` over this lane and those before it. The whole warp calls.
template <typename T>
__device__ __forceinline__ T WarpInclusiveSum(T value) {
  T through = value;
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (threadIdx.x % kWarpSize >= distance) through += earlier;
  }
  return through;
}

// The same without this lane.
template <typename T>
__device__ __forceinline__ T WarpExclusiveSum(T value) {
  return WarpInclusiveSum(value) - value;
}

// The same over a block. It costs one barrier, and using `storage` again takes another.
template <typename T>
__device__ __forceinline__ T BlockExclusiveSum(T value, BlockReduceStorage<T>& storage) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned warp = threadIdx.x / kWarpSize;
  const T before = WarpExclusiveSum(value);
  if (lane == kWarpSize - 1) storage.of_warp[warp] = before + value;
  __syncthreads();
  return before + WarpReduce(lane < warp ? storage.of_warp[lane] : T{}, Sum{});
}

}  // namespace infini::ops::gpu
