#pragma once

// Reductions in a fixed order, for any warp width. Blocks are one-dimensional and whole warps.

#include <cstdint>

#include "gpu/base/device.h"

namespace infini::ops::gpu {

inline constexpr int kMaxBlockThreads = 1024;

struct Sum {
  template <typename T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  // As `fmax`, a number beats NaN.
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }

  template <typename T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

// Combines each aligned group of `kLanes` lanes; all of them get the result. The whole warp calls.
template <int kLanes = kWarpSize, typename T, typename Combine>
__device__ __forceinline__ T WarpReduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The least of the warp's values. NVIDIA has an instruction for that.
__device__ __forceinline__ std::uint32_t WarpMin(std::uint32_t value) {
#ifdef INFINI_OPS_PTX
  return __reduce_min_sync(kAllLanes, value);
#else
  return ~WarpReduce(~value, Max{});
#endif
}

__device__ __forceinline__ std::uint64_t WarpMin(std::uint64_t value) {
  const auto high = static_cast<std::uint32_t>(value >> 32);
  const std::uint32_t least_high = WarpMin(high);
  return std::uint64_t{least_high} << 32 |
         WarpMin(high == least_high ? static_cast<std::uint32_t>(value) : UINT32_MAX);
}

// `WarpReduce` with a group size that is known only at run time.
template <typename Combine>
__device__ __forceinline__ float GroupReduce(float value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Shared memory for one `BlockReduce`. Using it again takes a barrier in between.
template <typename T>
struct BlockReduceStorage {
  T of_warp[kMaxBlockThreads / kWarpSize];
};

// Every thread of the block calls, and gets the result. It costs one barrier.
template <typename T, typename Combine>
__device__ __forceinline__ T BlockReduce(T value, T identity, Combine combine,
                                         BlockReduceStorage<T>& storage) {
  const unsigned lane = threadIdx.x % kWarpSize;
  value = WarpReduce(value, combine);
  if (lane == 0) storage.of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return WarpReduce(lane < blockDim.x / kWarpSize ? storage.of_warp[lane] : identity, combine);
}

}  // namespace infini::ops::gpu
