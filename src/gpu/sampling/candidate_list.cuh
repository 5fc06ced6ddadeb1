#pragma once

#include <cstdint>

#include "gpu/base/cluster.cuh"
#include "primitives/order_key.h"

namespace infini::ops::gpu {

// A short list of keys in a block's shared memory, in no order. Apart from `Append`, the whole
// block calls together.
template <typename Cluster, int kThreads>
class CandidateList {
 public:
  static constexpr int kCapacity = 2048;

  // One thread's candidate, if it has one.
  struct Ranked {
    __device__ bool Reaches(std::uint64_t goal) const { return before < goal && goal <= through; }

    OrderKey key;
    int place;              // From 1, or 0 without a candidate.
    std::uint64_t before;   // The sizes of the candidates ahead of it.
    std::uint64_t through;  // The same with its own.
  };

  // A barrier must come before the next `Append`.
  __device__ void Clear() {
    if (threadIdx.x == 0) own_count_ = 0;
  }

  // Whether it fitted.
  __device__ bool Append(OrderKey key) {
    const int place = atomicAdd(&own_count_, 1);
    if (place < kCapacity) keys_[place] = key;
    return place < kCapacity;
  }

  // How many were appended in this block, once all have been.
  __device__ int OwnCount() const {
    __syncthreads();
    return own_count_;
  }

  // Gives the length of the cluster's lists together. If that fits, each block now has all of them.
  __device__ int Share() {
    Cluster::Sync();
    if (threadIdx.x < Cluster::kMaxSize) {
      const int steps = threadIdx.x;
      counts_[steps] =
          steps < Cluster::Size() ? Cluster::Read(Cluster::Rank() + steps, own_count_) : 0;
    }
    __syncthreads();
    int total = 0;
    for (const int count : counts_) total += count;
    if constexpr (Cluster::kMaxSize > 1) {
      for (int i = counts_[0] + threadIdx.x; i < total && total <= kCapacity; i += kThreads) {
        int steps = 0;
        int place = i;
        while (place >= counts_[steps]) place -= counts_[steps++];
        keys_[i] = Cluster::Read(Cluster::Rank() + steps, keys_[place]);
      }
      Cluster::Sync();
    }
    return total;
  }

  template <typename Visit>
  __device__ void ForEach(int count, const Visit& visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) visit(keys_[i]);
  }

  // Puts `replace(key)` for each key, or drops it if that is `kLastKey`.
  template <typename Replace>
  __device__ void Rewrite(int count, const Replace& replace) {
    OrderKey own[kCapacity / kThreads];
#pragma unroll
    for (int i = 0; i < kCapacity / kThreads; ++i) {
      const int place = i * kThreads + threadIdx.x;
      own[i] = place < count ? replace(keys_[place]) : kLastKey;
    }
    __syncthreads();
    Clear();
    __syncthreads();
    for (const OrderKey key : own) {
      if (key != kLastKey) Append(key);
    }
  }

  // Gives each of at most `kThreads` candidates a thread, which adds up the ones ahead of it.
  template <typename SizeOf>
  __device__ Ranked Rank(int count, const SizeOf& size_of) {
    const bool has_candidate = static_cast<int>(threadIdx.x) < count;
    const OrderKey key = has_candidate ? keys_[threadIdx.x] : kLastKey;
    if (has_candidate) sizes_[threadIdx.x] = size_of(key);
    __syncthreads();
    Ranked ranked{key, 0, 0, 0};
    if (!has_candidate) return ranked;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const std::uint32_t size = sizes_[i];
      ranked.place += keys_[i] <= key ? 1 : 0;
      ranked.through += keys_[i] <= key ? size : 0;
    }
    ranked.before = ranked.through - sizes_[threadIdx.x];
    return ranked;
  }

  // Calls `visit(key, how many are ahead of it)` for the candidates that this block appended.
  // `Share` has left them first in its list, and gave `count`.
  template <typename Visit>
  __device__ void ForEachWithPlace(int count, const Visit& visit) const {
    for (int own = threadIdx.x; own < counts_[0]; own += kThreads) {
      const OrderKey key = keys_[own];
      int ahead = 0;
#pragma unroll 8
      for (int i = 0; i < count; ++i) ahead += keys_[i] < key ? 1 : 0;
      visit(key, ahead);
    }
  }

 private:
  alignas(16) OrderKey keys_[kCapacity];
  std::uint32_t sizes_[kThreads];
  int counts_[Cluster::kMaxSize];  // Of this block and the next ones, in a circle.
  int own_count_;
};

}  // namespace infini::ops::gpu
