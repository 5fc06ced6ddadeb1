#pragma once

// A stable counting sort of positions by expert. Each block places one chunk of the positions. From
// the counts of all chunks it knows where each expert's run starts, and how much of it the chunks
// before its own fill. A first kernel takes those counts, unless the positions are so few that
// every block counts them itself.
//
// `expert_at(position)` gives an expert, or a negative number for a position that is dropped.

#include <algorithm>
#include <cstddef>

#include "gpu/base/launch.h"
#include "gpu/base/scan.cuh"

namespace infini::ops::gpu {

inline constexpr int kSortThreads = 512;

struct SortPlan {
  static constexpr int kLargestTable = 1 << 16;  // Every block reads all of it.

  SortPlan(const Context& context, int size, int num_experts, std::int64_t wanted_blocks)
      : size(size), num_experts(num_experts) {
    const int multiprocessors = FactsOf(context).multiprocessors;
    const int most = HasTable() ? kLargestTable / num_experts : multiprocessors;
    blocks = static_cast<int>(
        std::clamp<std::int64_t>(wanted_blocks, 1, std::min(most, multiprocessors)));
    chunk_size = CeilDiv(size, blocks);
  }

  INFINI_OPS_HOST_DEVICE bool HasTable() const { return size > 4 * kSortThreads; }
  std::size_t RowBytes() const { return num_experts * sizeof(int); }
  std::size_t TableBytes() const { return HasTable() ? blocks * RowBytes() : 0; }

  // Of the kernel that uses a `ChunkSort`.
  LaunchShape Shape() const { return {blocks, kSortThreads, 2 * RowBytes()}; }

  __device__ int Begin() const { return min(size, static_cast<int>(blockIdx.x) * chunk_size); }
  __device__ int End() const { return min(size, Begin() + chunk_size); }

  int size;
  int num_experts;
  int blocks;
  int chunk_size;
  int* table = nullptr;  // `[chunk, expert]`, in scratch memory.
};

template <typename ExpertAt>
__global__ void __launch_bounds__(kSortThreads)
    CountChunksKernel(const SortPlan plan, const ExpertAt expert_at) {
  int* const counts = DynamicSharedMemory<int>();
  for (int i = threadIdx.x; i < plan.num_experts; i += kSortThreads) counts[i] = 0;
  __syncthreads();
  AllowNextKernel();
  WaitForPreviousKernel();
  for (int i = plan.Begin() + threadIdx.x; i < plan.End(); i += kSortThreads) {
    if (const int expert = expert_at(i); expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < plan.num_experts; i += kSortThreads) {
    plan.table[blockIdx.x * plan.num_experts + i] = counts[i];
  }
}

// Fills the plan's table, if it has one.
template <typename ExpertAt>
void CountChunks(const Context& context, const SortPlan& plan, const ExpertAt& expert_at) {
  if (!plan.HasTable()) return;
  Launch(context, CountChunksKernel<ExpertAt>, {plan.blocks, kSortThreads, plan.RowBytes()}, plan,
         expert_at);
}

// The whole block calls the constructor and then, after `WaitForPreviousKernel`, each member in
// turn. Each run starts at a multiple of `alignment`.
template <typename ExpertAt>
class ChunkSort {
 public:
  __device__ ChunkSort(const SortPlan& plan, const ExpertAt& expert_at, int alignment)
      : plan_(plan), expert_at_(expert_at), alignment_(alignment) {
    for (int i = threadIdx.x; i < plan.num_experts; i += kSortThreads) next_[i] = ends_[i] = 0;
    __syncthreads();
  }

  __device__ void FindRuns() {
    __shared__ BlockReduceStorage<int> scan;
    if (plan_.HasTable()) {
      AddTable();
    } else {
      for (int position = threadIdx.x; position < plan_.size; position += kSortThreads) {
        const int expert = expert_at_(position);
        if (expert >= 0) atomicAdd((position < plan_.Begin() ? next_ : ends_) + expert, 1);
      }
    }
    __syncthreads();
    const int share = CeilDiv(plan_.num_experts, kSortThreads);
    const int first = threadIdx.x * share, last = min(plan_.num_experts, first + share);
    int own = 0;
    for (int i = first; i < last; ++i) own += RoundUp(next_[i] + ends_[i], alignment_);
    int start = BlockExclusiveSum(own, scan);
    for (int i = first; i < last; ++i) {
      next_[i] += start;
      ends_[i] += next_[i];
      start = RoundUp(ends_[i], alignment_);
    }
    __syncthreads();
  }

  __device__ int end(int expert) const { return ends_[expert]; }

  // Also of the expert past the last.
  __device__ int Start(int expert) const {
    return expert == 0 ? 0 : RoundUp(ends_[expert - 1], alignment_);
  }

  // Takes the chunk a position for each thread at a time. Every thread calls
  // `visit(position, expert, place)`, with a place of -1 for a position that is dropped or past the
  // chunk.
  template <typename Visit>
  __device__ void Place(Visit visit) {
    __shared__ int tile[kSortThreads];
    const int thread = threadIdx.x, limit = plan_.End();
    for (int position = plan_.Begin() + thread; position - thread < limit;
         position += kSortThreads) {
      const int expert = tile[thread] = position < limit ? expert_at_(position) : -1;
      __syncthreads();
      int place = -1;
      if (expert >= 0) {
        place = next_[expert];
#pragma unroll 8
        for (int i = 0; i < thread; ++i) place += tile[i] == expert ? 1 : 0;
        if (place >= ends_[expert]) place = -1;  // Another stream has changed the ids meanwhile.
      }
      visit(position, expert, place);
      __syncthreads();
      if (expert >= 0) atomicAdd(&next_[expert], 1);
    }
  }

 private:
  __device__ void AddTable() {
    const int slices = max(1, kSortThreads / plan_.num_experts);
    for (int task = threadIdx.x; task < slices * plan_.num_experts; task += kSortThreads) {
      const int expert = task % plan_.num_experts;
      int earlier = 0;
      int all = 0;
#pragma unroll 8
      for (unsigned row = task / plan_.num_experts; row < gridDim.x; row += slices) {
        const int count = plan_.table[row * plan_.num_experts + expert];
        earlier += row < blockIdx.x ? count : 0;
        all += count;
      }
      atomicAdd(&next_[expert], earlier);
      atomicAdd(&ends_[expert], all - earlier);
    }
  }

  const SortPlan& plan_;
  const ExpertAt& expert_at_;
  const int alignment_;
  // Of each expert's run: this block's next place, and the end. While `FindRuns` counts, they are
  // the positions before this chunk, and the others.
  int* const next_ = DynamicSharedMemory<int>();
  int* const ends_ = next_ + plan_.num_experts;
};

}  // namespace infini::ops::gpu
