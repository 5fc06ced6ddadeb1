#pragma once

// A thread block cluster, with the interface of `SingleBlock`. No block may exit while another can
// still read its shared memory.

#include "gpu/base/launch.h"

namespace infini::ops::gpu {

struct HardwareCluster {
  static constexpr int kMaxSize = 8;

  __device__ static int Size() { return __clusterSizeInBlocks(); }
  __device__ static int Rank() { return __clusterRelativeBlockRank(); }
  __device__ static int Index() { return __clusterIdx().x; }
  __device__ static int Count() { return __clusterGridDimInClusters().x; }

  __device__ static void Sync() {
#if CUDART_VERSION >= 12080
    // This release needs no fence of the whole device. It covers only the block's own shared
    // memory, which is why no block may write to another's.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    Arrive();
#else
    asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
    Wait();
  }

  __device__ static void Arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
  __device__ static void Wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  template <typename T>
  __device__ static T Read(int rank, const T& own) {
    return *static_cast<const T*>(__cluster_map_shared_rank(&own, rank & (Size() - 1)));
  }
};

}  // namespace infini::ops::gpu
