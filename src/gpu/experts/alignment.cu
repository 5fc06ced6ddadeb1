// Each block places one chunk of the positions. From the counts of all chunks it knows where
// each expert's run starts, and how much of it the chunks before its own fill. A first kernel
// takes those counts, unless the ids are so few that every block counts them itself.

#include <algorithm>
#include <optional>

#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/scan.cuh"
#include "gpu/base/scratch.h"
#include "primitives/experts/experts.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 512;

struct Guards {
  IndexGuard ids;
  IndexGuard expert_map;
};

// Negative for a position that is dropped.
__device__ int ExpertAt(const ExpertAlignment::Args& args, const Guards& guards, int position) {
  std::int64_t id = args.IdAt(position);
  if (id < 0 || !guards.ids.Check(id, args.num_experts)) return -1;
  if (args.expert_map) id = args.expert_map.Id(id);
  return id >= 0 && guards.expert_map.Check(id, args.num_experts) ? static_cast<int>(id) : -1;
}

// Fills row `blockIdx.x` of `table`, `[chunk, expert]`.
__global__ void __launch_bounds__(kThreads)
    CountKernel(const ExpertAlignment::Args args, const Guards guards, int chunk_size, int* table) {
  int* const counts = DynamicSharedMemory<int>();
  const int begin = min(args.size, static_cast<int>(blockIdx.x) * chunk_size);
  for (int i = threadIdx.x; i < args.num_experts; i += kThreads) counts[i] = 0;
  __syncthreads();
  AllowNextKernel();
  WaitForPreviousKernel();
  for (int i = begin + threadIdx.x; i < min(args.size, begin + chunk_size); i += kThreads) {
    if (const int expert = ExpertAt(args, guards, i); expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < args.num_experts; i += kThreads) {
    table[blockIdx.x * args.num_experts + i] = counts[i];
  }
}

// Writes what is not a position: the experts of the blocks, the padding and the tails.
__device__ void Pad(const ExpertAlignment::Args& args, const Guards& guards, const int* counts,
                    const int* starts) {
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
      const std::int64_t id = args.block_map ? args.block_map.Id(expert) : expert;
      const bool is_present = id >= 0 && guards.expert_map.Check(id, args.num_experts);
      args.block_experts.SetInteger(i, 0, is_present ? id : -1);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    AlignKernel(const ExpertAlignment::Args args, const Guards guards, int chunk_size,
                const int* table) {
  __shared__ BlockReduceStorage<int> scan;
  __shared__ int tile[kThreads];
  int* const counts = DynamicSharedMemory<int>();
  int* const starts = counts + args.num_experts;
  int* const placed = starts + args.num_experts;  // By earlier chunks and tiles.
  const int thread = threadIdx.x;
  const int begin = min(args.size, static_cast<int>(blockIdx.x) * chunk_size);
  const int end = min(args.size, begin + chunk_size);
  for (int i = thread; i < args.num_experts; i += kThreads) counts[i] = placed[i] = 0;
  __syncthreads();
  AllowNextKernel();
  WaitForPreviousKernel();

  if (table == nullptr) {
    for (int position = thread; position < args.size; position += kThreads) {
      const int expert = ExpertAt(args, guards, position);
      if (expert >= 0) atomicAdd(position < begin ? &placed[expert] : &counts[expert], 1);
    }
  } else {
    const int slices = max(1, kThreads / args.num_experts);
    for (int task = thread; task < slices * args.num_experts; task += kThreads) {
      const int expert = task % args.num_experts;
      int earlier = 0;
      int all = 0;
#pragma unroll 8
      for (unsigned row = task / args.num_experts; row < gridDim.x; row += slices) {
        const int count = table[row * args.num_experts + expert];
        earlier += row < blockIdx.x ? count : 0;
        all += count;
      }
      atomicAdd(&placed[expert], earlier);
      atomicAdd(&counts[expert], all - earlier);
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
  Pad(args, guards, counts, starts);

  for (int position = begin + thread; position - thread < end; position += kThreads) {
    const int expert = tile[thread] = position < end ? ExpertAt(args, guards, position) : -1;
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
  constexpr int kFewIds = 4 * kThreads;
  constexpr int kLargestTable = 1 << 16;  // Every block reads all of it.
  const std::int64_t wanted = std::max<std::int64_t>(CeilDiv(args.size, kThreads),
                                                     CeilDiv(args.sorted_size, kFillPerBlock));
  const int most = std::min(FactsOf(context).multiprocessors, kLargestTable / args.num_experts);
  const int blocks = static_cast<int>(std::clamp<std::int64_t>(wanted, 1, most));
  const int chunk_size = CeilDiv(args.size, blocks);
  const std::size_t row_bytes = args.num_experts * sizeof(int);
  const Guards guards{IndexGuard(context, "topk_ids"), IndexGuard(context, "expert_map")};

  std::optional<Scratch> scratch;
  int* table =
      args.size > kFewIds ? scratch.emplace(context, blocks * row_bytes).data<int>() : nullptr;
  if (table != nullptr) {
    Launch(context, CountKernel, {blocks, kThreads, row_bytes}, args, guards, chunk_size, table);
  }
  Launch(context, AlignKernel, {blocks, kThreads, 3 * row_bytes}, args, guards, chunk_size, table);
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertAlignment, AlignInBlocks, Level::kPortable,
                      Features(experts::kIdTypes, ExpertAlignment::Feature::kExpertMap,
                               ExpertAlignment::Feature::kBlockMap));

}  // namespace
}  // namespace infini::ops::gpu
