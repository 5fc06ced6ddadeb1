#pragma once

// A cluster is the blocks that work on one row and can read each other's shared memory. Hopper has
// them in hardware (`sm90/cluster.cuh`); on any GPU, a single block is one. Grids and blocks are
// one-dimensional.

#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"

namespace infini::ops::gpu {

struct SingleBlock {
  static constexpr int kMaxSize = 1;

  __device__ static int Size() { return 1; }
  __device__ static int Rank() { return 0; }
  __device__ static int Index() { return blockIdx.x; }
  __device__ static int Count() { return gridDim.x; }

  // A barrier after which every block can `Read` what the others wrote before it.
  __device__ static void Sync() { __syncthreads(); }

  // A barrier in two halves, which tells only that every block is done reading.
  __device__ static void Arrive() {}
  __device__ static void Wait() { __syncthreads(); }

  // The twin of the shared variable `own` in block `rank`, modulo the size, which is a power of
  // two. Use the value before the next barrier: its owner may change it afterwards.
  template <typename T>
  __device__ static T Read(int /*rank*/, const T& own) {
    return own;
  }
};

// Combines `value` over the cluster, for a sum or for a `combine` that may see a value twice. The
// cluster must synchronize before it reduces with the same types again, or exits.
template <typename Cluster, typename T, typename Combine>
__device__ T ClusterReduce(T value, Combine combine) {
  __shared__ BlockReduceStorage<T> storage;
  constexpr bool kSums = std::is_same_v<Combine, Sum>;
  value = BlockReduce(value, kSums ? T{} : value, combine, storage);
  if constexpr (Cluster::kMaxSize > 1) {
    __shared__ T of_block;
    if (threadIdx.x == 0) of_block = value;
    Cluster::Sync();
    const int lane = threadIdx.x % kWarpSize;
    if (kSums) value = T{};
    if (lane < Cluster::Size()) value = Cluster::Read(lane, of_block);
    value = __shfl_sync(kAllLanes, WarpReduce<Cluster::kMaxSize>(value, combine), 0);
  }
  return value;
}

}  // namespace infini::ops::gpu
