#pragma once

#include <cstdint>

#include "gpu/scan.cuh"

namespace infini::ops::gpu {

// 64-bit sums in shared memory, one histogram in each block of a team. Apart from `Add`, the whole
// team calls together. The halves are apart because only 32-bit shared atomics are one instruction.
template <int kSize, int kThreads>
class Histogram {
 public:
  // The team must have synchronized since it last read this histogram.
  __device__ void Clear() {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) Set(i * kThreads + threadIdx.x, 0);
    __syncthreads();
  }

  __device__ void Add(int bin, std::uint32_t amount) {
    if (atomicAdd(&low_[bin], amount) + amount < amount) atomicAdd(&high_[bin], 1U);
  }

  // Turns the bins into running totals, which the rest of the interface reads.
  template <typename Team>
  __device__ void Accumulate() {
    __syncthreads();
    std::uint64_t totals[kPerThread];
    std::uint64_t own = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) totals[i] = own += Get(threadIdx.x * kPerThread + i);
    const std::uint64_t before = BlockExclusiveSum(own, scan_);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) Set(threadIdx.x * kPerThread + i, before + totals[i]);
    Team::Sync();
  }

  // The team's total in the bins before `end`.
  template <typename Team>
  __device__ std::uint64_t Before(int end) {
    std::uint64_t total = 0;
#pragma unroll
    for (int rank = 0; rank < Team::kMaxSize; ++rank) {
      if (rank < Team::Size() && end > 0) total += Team::In(rank, *this).Get(end - 1);
    }
    return total;
  }

  // The bin in which the team's running total reaches `goal`, or else the last.
  template <typename Team>
  __device__ int Find(std::uint64_t goal) {
    const int thread = threadIdx.x;
    const int first =
        kGroupSize * __syncthreads_count(thread + 1 < kSize / kGroupSize &&
                                         Before<Team>((thread + 1) * kGroupSize) < goal);
    return first +
           __syncthreads_count(thread + 1 < kGroupSize && Before<Team>(first + thread + 1) < goal);
  }

 private:
  static constexpr int kPerThread = kSize / kThreads;
  static constexpr int kGroupSize = 32;
  static_assert(kSize % kThreads == 0 && kSize / kGroupSize <= kThreads);

  __device__ std::uint64_t Get(int bin) const {
    return std::uint64_t{high_[bin]} << 32 | low_[bin];
  }

  __device__ void Set(int bin, std::uint64_t value) {
    low_[bin] = static_cast<std::uint32_t>(value);
    high_[bin] = static_cast<std::uint32_t>(value >> 32);
  }

  alignas(16) std::uint32_t low_[kSize];
  std::uint32_t high_[kSize];
  BlockReduceStorage<std::uint64_t> scan_;
};

}  // namespace infini::ops::gpu
