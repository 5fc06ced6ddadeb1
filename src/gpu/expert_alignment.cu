// Each block places one stretch of the positions. It first counts all ids by itself, which is
// cheaper than a second launch, and so knows where each expert's run starts and how much of it the
// stretches before its own fill.

#include <algorithm>

#include "gpu/index_guard.h"
#include "gpu/items.cuh"
#include "gpu/scan.cuh"
#include "ops/experts.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kMostBlocks = 128;
constexpr int kLoads = 8;  // In flight in each thread.

struct Guards {
  IndexGuard ids;
  IndexGuard expert_map;
};

template <typename Id>
__device__ Id IdAt(const ExpertAlignment::Args& args, const Divisor& top_k, std::int64_t position) {
  const std::int64_t column = top_k.Split(position);
  return static_cast<const Id*>(args.ids.data)[args.ids.Offset(position, column)];
}

// Negative for an id that is dropped.
template <typename Id>
__device__ int ExpertOf(const ExpertAlignment::Args& args, const Guards& guards, Id stored) {
  std::int64_t id = stored;
  if (id < 0 || stored == static_cast<Id>(-1) || !guards.ids.Check(id, args.num_experts)) return -1;
  if (args.expert_map) id = args.expert_map.Id(id);
  return id >= 0 && guards.expert_map.Check(id, args.num_experts) ? static_cast<int>(id) : -1;
}

// Writes what is not a position: the experts of the blocks, the padding and the tails.
__device__ void Pad(const ExpertAlignment::Args& args, const int* counts, const int* starts) {
  const int last = args.num_experts - 1;
  const int padded_size = starts[last] + RoundUp(counts[last], args.block_size);
  const std::int64_t thread = blockIdx.x * kThreads + threadIdx.x;
  const std::int64_t threads = gridDim.x * kThreads;
  if (thread == 0) args.padded_size.SetInteger(0, 0, padded_size);
  for (std::int64_t i = padded_size + thread; i < args.sorted_size; i += threads) {
    args.sorted.SetInteger(i, 0, args.size);
  }
  for (std::int64_t i = padded_size / args.block_size + thread; i < args.num_blocks; i += threads) {
    args.block_experts.SetInteger(i, 0, -1);
  }

  const int lane = threadIdx.x % kWarpSize;
  for (std::int64_t expert = thread / kWarpSize; expert <= last; expert += threads / kWarpSize) {
    const int start = starts[expert];
    const int end = expert == last ? padded_size : starts[expert + 1];
    for (int i = start + counts[expert] + lane; i < end; i += kWarpSize) {
      args.sorted.SetInteger(i, 0, args.size);
    }
    for (int i = start / args.block_size + lane; i < end / args.block_size; i += kWarpSize) {
      args.block_experts.SetInteger(i, 0, expert);
    }
  }
}

template <typename Id>
__global__ void __launch_bounds__(kThreads)
    AlignKernel(const ExpertAlignment::Args args, const Guards guards, const Divisor top_k,
                int stretch) {
  __shared__ BlockReduceStorage<int> scan;
  __shared__ int tile[kThreads];
  int* const counts = DynamicSharedMemory<int>();
  int* const starts = counts + args.num_experts;
  int* const placed = starts + args.num_experts;  // By earlier stretches and tiles.
  const int thread = threadIdx.x;
  const int begin = min(args.size, static_cast<int>(blockIdx.x) * stretch);
  const int end = min(args.size, begin + stretch);
  for (int i = thread; i < args.num_experts; i += kThreads) counts[i] = placed[i] = 0;
  __syncthreads();
  AllowNextKernel();
  WaitForPreviousKernel();

  for (int first = thread; first < args.size; first += kLoads * kThreads) {
    Id ids[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int position = first + i * kThreads;
      ids[i] = position < args.size ? IdAt<Id>(args, top_k, position) : static_cast<Id>(-1);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int expert = ExpertOf(args, guards, ids[i]);
      if (expert >= 0)
        atomicAdd(first + i * kThreads < begin ? &placed[expert] : &counts[expert], 1);
    }
  }
  __syncthreads();

  const int share = CeilDiv(args.num_experts, kThreads);
  const int share_end = min(args.num_experts, (thread + 1) * share);
  int own = 0;
  for (int i = thread * share; i < share_end; ++i) {
    counts[i] += placed[i];
    starts[i] = own;
    own += RoundUp(counts[i], args.block_size);
  }
  const int before = BlockExclusiveSum(own, scan);
  for (int i = thread * share; i < share_end; ++i) starts[i] += before;
  __syncthreads();
  Pad(args, counts, starts);

  for (int position = begin + thread; position - thread < end; position += kThreads) {
    const int expert = tile[thread] =
        position < end ? ExpertOf(args, guards, IdAt<Id>(args, top_k, position)) : -1;
    __syncthreads();
    if (expert >= 0) {
      int place = placed[expert];
#pragma unroll 8
      for (int i = 0; i < thread; ++i) place += tile[i] == expert ? 1 : 0;
      // It can fail only if another stream changes the ids meanwhile.
      if (place < counts[expert]) args.sorted.SetInteger(starts[expert] + place, 0, position);
    }
    __syncthreads();
    if (expert >= 0) atomicAdd(&placed[expert], 1);
  }
}

bool AlignInBlocks(const Context& context, const ExpertAlignment::Args& args) {
  constexpr std::int64_t kFillPerBlock = 4 * kThreads;
  const std::int64_t wanted = std::max<std::int64_t>(CeilDiv(args.size, kThreads),
                                                     CeilDiv(args.sorted_size, kFillPerBlock));
  const int blocks = static_cast<int>(std::clamp<std::int64_t>(wanted, 1, kMostBlocks));
  const Guards guards{IndexGuard(context, "topk_ids"), IndexGuard(context, "expert_map")};
  const auto kernel = args.ids.dtype == DataType::kInt32   ? AlignKernel<std::int32_t>
                      : args.ids.dtype == DataType::kInt64 ? AlignKernel<std::int64_t>
                                                           : AlignKernel<std::uint32_t>;
  Launch(context, kernel, {blocks, kThreads, 3 * args.num_experts * sizeof(int)}, args, guards,
         Divisor(args.top_k), CeilDiv(args.size, blocks));
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertAlignment, AlignInBlocks, Level::kPortable);

}  // namespace
}  // namespace infini::ops::gpu
