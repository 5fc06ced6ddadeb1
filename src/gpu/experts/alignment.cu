// The counting sort, with each expert's run padded to whole blocks.

#include <algorithm>

#include "gpu/base/index_guard.h"
#include "gpu/base/scratch.h"
#include "gpu/experts/counting_sort.cuh"
#include "primitives/experts/experts.h"

namespace infini::ops::gpu {
namespace {

struct ExpertAt {
  __device__ int operator()(int position) const {
    std::int64_t id = args.IdAt(position);
    if (id < 0 || !id_guard.Check(id, args.num_experts)) return -1;
    if (args.expert_map) id = args.expert_map.Id(id);
    return id >= 0 && map_guard.Check(id, args.num_experts) ? static_cast<int>(id) : -1;
  }

  ExpertAlignment::Args args;
  IndexGuard id_guard;
  IndexGuard map_guard;
};

// Writes what is not a position: the experts of the blocks, the padding and the tails.
__device__ void Pad(const ExpertAt& ids, const ChunkSort<ExpertAt>& sort) {
  const ExpertAlignment::Args& args = ids.args;
  const int padded_size = sort.Start(args.num_experts);
  const std::int64_t thread = blockIdx.x * kSortThreads + threadIdx.x;
  const std::int64_t threads = gridDim.x * kSortThreads;
  if (thread == 0) args.padded_size.SetInteger(0, 0, padded_size);
  for (std::int64_t i = padded_size + thread; i < args.sorted_size; i += threads) {
    args.sorted.SetInteger(i, 0, args.size);
  }
  for (std::int64_t i = padded_size / args.block_size + thread; i < args.num_blocks; i += threads) {
    args.block_experts.SetInteger(i, 0, -1);
  }

  const int lane = threadIdx.x % kWarpSize;
  for (std::int64_t expert = thread / kWarpSize; expert < args.num_experts;
       expert += threads / kWarpSize) {
    const int start = sort.Start(expert), end = sort.Start(expert + 1);
    for (int i = sort.end(expert) + lane; i < end; i += kWarpSize) {
      args.sorted.SetInteger(i, 0, args.size);
    }
    for (int i = start / args.block_size + lane; i < end / args.block_size; i += kWarpSize) {
      const std::int64_t id = args.block_map ? args.block_map.Id(expert) : expert;
      const bool is_present = id >= 0 && ids.map_guard.Check(id, args.num_experts);
      args.block_experts.SetInteger(i, 0, is_present ? id : -1);
    }
  }
}

__global__ void __launch_bounds__(kSortThreads)
    AlignKernel(const SortPlan plan, const ExpertAt ids) {
  ChunkSort<ExpertAt> sort(plan, ids, ids.args.block_size);
  AllowNextKernel();
  WaitForPreviousKernel();
  sort.FindRuns();
  Pad(ids, sort);
  sort.Place([&](int position, int /*expert*/, int place) {
    if (place >= 0) ids.args.sorted.SetInteger(place, 0, position);
  });
}

bool AlignInBlocks(const Context& context, const ExpertAlignment::Args& args) {
  constexpr std::int64_t kFillPerBlock = 4 * kSortThreads;
  SortPlan plan(context, args.size, args.num_experts,
                std::max<std::int64_t>(CeilDiv(args.size, kSortThreads),
                                       CeilDiv(args.sorted_size, kFillPerBlock)));
  const Scratch table(context, plan.TableBytes());
  plan.table = table.data<int>();
  const ExpertAt ids{args, IndexGuard(context, "topk_ids"), IndexGuard(context, "expert_map")};
  CountChunks(context, plan, ids);
  Launch(context, AlignKernel, plan.Shape(), plan, ids);
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertAlignment, AlignInBlocks, Level::kPortable,
                      Features(experts::kIdTypes, ExpertAlignment::Feature::kExpertMap,
                               ExpertAlignment::Feature::kBlockMap));

}  // namespace
}  // namespace infini::ops::gpu
