#pragma once

#include <cstdint>

#include "core/strided.h"
#include "gpu/base/scan.cuh"

namespace infini::ops::gpu {

// 64-bit sums in shared memory, one histogram in each block of a cluster. Apart from adding, the
// whole cluster calls together. The halves are apart because only 32-bit shared atomics are one
// instruction. Reading another block is slow, so a search takes only the sums of groups and one
// group's bins.
template <int kSize, int kThreads>
class Histogram {
 public:
  // Bins past the last, which take additions and count for nothing.
  static constexpr int kSpareBins = 32;

  struct Place {
    int bin;
    std::uint64_t before;  // The cluster's total in the earlier bins.
  };

  // The cluster must have synchronized since it last read this histogram.
  __device__ void Clear() {
#pragma unroll
    for (int i = threadIdx.x; i < kSize + kSpareBins; i += kThreads) low_[i] = high_[i] = 0;
    __syncthreads();
  }

  __device__ void Add(int bin, std::uint32_t amount) {
    if (atomicAdd(&low_[bin], amount) + amount < amount) atomicAdd(&high_[bin], 1U);
  }

  // Adds 1, in a histogram of nothing else.
  __device__ void Count(int bin) { atomicAdd(&low_[bin], 1U); }

  // Ends the adding, and gives the cluster's total.
  template <typename Cluster>
  __device__ std::uint64_t Close() {
    constexpr int kPerThread = kSize / kThreads;
    constexpr int kLanes = kGroupSize / kPerThread;
    __syncthreads();
    std::uint64_t sum = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      sum += Join(high_[threadIdx.x * kPerThread + i], low_[threadIdx.x * kPerThread + i]);
    }
    sum = WarpReduce<kLanes>(sum, Sum{});
    if (threadIdx.x % kLanes == 0) own_groups_[threadIdx.x / kLanes] = sum;
    Cluster::Sync();
    Scan<Cluster, kGroups>(
        [&](int rank, int group) { return Cluster::Read(rank, own_groups_[group]); },
        [&](int group, std::uint64_t before, std::uint64_t size) {
          through_group_[group] = before + size;
        });
    return through_group_[kGroups - 1];
  }

  // Where the cluster's running total reaches `goal`, which is in `[1, total]`. Searching again
  // takes a barrier in between.
  template <typename Cluster>
  __device__ Place Find(std::uint64_t goal) {
    int group = 0;
#pragma unroll
    for (int step = kGroups / 2; step > 0; step /= 2) {
      if (threadIdx.x < kWarpSize && through_group_[group + step - 1] < goal) group += step;
    }
    const int first = group * kGroupSize;
    const std::uint64_t start = group == 0 ? 0 : through_group_[group - 1];
    Scan<Cluster, kGroupSize>(
        [&](int rank, int i) {
          return Join(Cluster::Read(rank, high_[first + i]), Cluster::Read(rank, low_[first + i]));
        },
        [&](int i, std::uint64_t before, std::uint64_t size) {
          before += start;
          if (before < goal && goal <= before + size) found_ = {first + i, before};
        });
    return found_;
  }

 private:
  static constexpr int kGroupSize = 32;
  static constexpr int kGroups = kSize / kGroupSize;
  static_assert(kSize % kThreads == 0 && (kSize & (kSize - 1)) == 0);

  __device__ static std::uint64_t Join(std::uint32_t high, std::uint32_t low) {
    return std::uint64_t{high} << 32 | low;
  }

  // The first warp sums `read(rank, i)` over the cluster, and calls `visit(i, before, sum)` for
  // each `i`. It ends in a barrier.
  template <typename Cluster, int kCount, typename Read, typename Visit>
  __device__ static void Scan(const Read& read, const Visit& visit) {
    constexpr int kPerLane = CeilDiv(kCount, kWarpSize);
    if (threadIdx.x < kWarpSize) {
      const int first = threadIdx.x * kPerLane;
      std::uint64_t sums[kPerLane] = {};
      std::uint64_t own = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
#pragma unroll
        for (int rank = 0; rank < Cluster::kMaxSize; ++rank) {
          // Reading without a branch keeps all the loads in flight.
          const std::uint64_t part = read(rank, (first + i) % kCount);
          sums[i] += rank < Cluster::Size() ? part : 0;
        }
        own += sums[i];
      }
      std::uint64_t before = WarpExclusiveSum(own);
#pragma unroll
      for (int i = 0; i < kPerLane; before += sums[i++]) {
        if (first + i < kCount) visit(first + i, before, sums[i]);
      }
    }
    __syncthreads();
  }

  alignas(16) std::uint32_t low_[kSize + kSpareBins];
  std::uint32_t high_[kSize + kSpareBins];
  std::uint64_t own_groups_[kGroups];
  std::uint64_t through_group_[kGroups];  // Running totals of the cluster.
  Place found_;
};

}  // namespace infini::ops::gpu
