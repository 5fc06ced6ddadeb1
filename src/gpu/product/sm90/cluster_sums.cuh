#pragma once

// Split-K within a cluster: its blocks each hold a part of the same sums, in registers.

#include <type_traits>

#include "gpu/base/sm90/cluster.cuh"
#include "gpu/base/sm90/ptx.cuh"

namespace infini::ops::gpu {

// Called by `kThreads` threads of each of the cluster's `blocks`, whose other threads exit. Each
// warp's sums are totalled, in order, by one of the blocks, and there the result is true. They pass
// through `shared`, which may be in use until all of the threads are here. `LeaveCluster` must
// follow.
template <int kThreads, typename Sum, int kCount>
__device__ __forceinline__ bool TotalAcrossCluster(Sum (&sums)[kCount], void* shared, int blocks) {
  using Quad = std::conditional_t<std::is_same_v<Sum, float>, float4, int4>;
  Quad* const own = static_cast<Quad*>(shared) + threadIdx.x % kThreads;
  const bool is_owner = (UniformWarpIndex() & (blocks - 1)) == HardwareCluster::Rank();
  // Two parts give the same total in either order, so the owner's can stay in its registers.
  const bool keeps_own = is_owner && blocks == 2;
  BarSync(1, kThreads);
  if (!keeps_own) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      own[i / 4 * kThreads] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
  }
  HardwareCluster::Sync();
  if (!is_owner) return false;
#pragma unroll
  for (Sum& sum : sums) sum = keeps_own ? sum : 0;
  const int first = keeps_own ? HardwareCluster::Rank() ^ 1 : 0;
#pragma unroll(kCount <= 32 ? 2 : 1)
  for (int rank = first; rank < (keeps_own ? first + 1 : blocks); ++rank) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const Quad part = HardwareCluster::Read(rank, own[i / 4 * kThreads]);
      sums[i] += part.x;
      sums[i + 1] += part.y;
      sums[i + 2] += part.z;
      sums[i + 3] += part.w;
    }
  }
  return true;
}

// Keeps this block's shared memory until the others have used what they read of it.
__device__ __forceinline__ void LeaveCluster() {
  HardwareCluster::Arrive();
  HardwareCluster::Wait();
}

}  // namespace infini::ops::gpu
