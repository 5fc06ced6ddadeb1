#pragma once

#include "gpu/reduce.cuh"

namespace infini::ops::gpu {

// The sum of `value` over the threads before this one. Every thread of the block calls. It costs
// one barrier, and using `storage` again takes another.
template <typename T>
__device__ __forceinline__ T BlockExclusiveSum(T value, BlockReduceStorage<T>& storage) {
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned warp = threadIdx.x / kWarpSize;
  T through = value;
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == kWarpSize - 1) storage.of_warp[warp] = through;
  __syncthreads();
  return through - value + WarpReduce(lane < warp ? storage.of_warp[lane] : T{}, Sum{});
}

}  // namespace infini::ops::gpu
