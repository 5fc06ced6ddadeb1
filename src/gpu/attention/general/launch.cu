// Attention for any GPU, dtype, head size, layout and option, in fp32 arithmetic.
//
// The rows of a sequence are its (query, head) pairs within one KV head. A block owns a tile of
// those rows and a slice of the value dimension, and walks the keys 64 at a time. Both products are
// tiled through shared memory, where everything is already `float`. Its 16 x 16 threads each hold
// `kThreadRows` rows: 4 of their scores and 8 of their outputs. When there are too few tiles to
// fill the device, the keys are split over several blocks as well.

#include <algorithm>
#include <cstdint>

#include "core/float_formats.h"
#include "core/strided.h"
#include "gpu/attention/general/row_tile.cuh"
#include "gpu/attention/general/schedule.cuh"
#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu {
namespace general {
namespace {

using attention::Min;
using attention::Sequence;

// Whether this block's share of `out` holds a NaN. The whole block calls.
__device__ bool HasNan(const Attention::Args& args, const Item& item, int tile_rows) {
  const int end_dim = Min(item.first_dim + kSliceDims, args.value_dim);
  bool has_nan = false;
  for (int r = static_cast<int>(threadIdx.x) / kSide; r < tile_rows; r += kSide) {
    const Row row = RowOf(args, item, r);
    if (!row.exists) break;
    const int64_t offset =
        args.out.Offset(item.sequence.index, item.sequence.first_query + row.query, row.head);
#pragma unroll 8
    for (int dim = item.first_dim + static_cast<int>(threadIdx.x) % kSide; dim < end_dim;
         dim += kSide) {
      const float value = LoadFloat(args.out.data, args.dtype, offset + dim * args.out.dim_stride);
      has_nan |= value != value;
    }
  }
  return __syncthreads_count(has_nan) != 0;
}

// The last block to get here has seen every other read the alarm.
__device__ void Clear(NanAlarm& alarm) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence();
  if (atomicAdd(&alarm.blocks_done, 1) + 1 == gridDim.x) alarm = {};
}

template <int kThreadRows>
__global__ void __launch_bounds__(kThreads, 2)
    AttentionKernel(Attention::Args args, Plan plan, SplitResults splits, IndexGuard guard) {
  constexpr int kRows = RowTile<kThreadRows>::kRows;
  __shared__ SharedTiles<kRows> shared;
  if (plan.redoes_nans) AllowNextKernel();
  WaitForPreviousKernel();
  if (plan.alarm != nullptr && plan.alarm->is_raised == 0) return;
  for (int64_t number = blockIdx.x; number < plan.num_items; number += gridDim.x) {
    const Item item = FindItem(args, plan, number, kRows, guard);
    const Sequence& sequence = item.sequence;
    const bool is_first =
        item.first_row == 0 && item.kv_head == 0 && item.first_dim == 0 && item.split == 0;
    if (plan.num_splits > 1 && is_first && threadIdx.x == 0) {
      const int first_part = static_cast<int>(sequence.index) * plan.num_splits;
      splits.sequence(sequence.index) = {sequence, first_part, plan.num_splits};
    }
    if (!RowOf(args, item, 0).exists) continue;
    if (plan.redoes_nans && !HasNan(args, item, kRows)) continue;
    RowTile<kThreadRows> tile(args, item, shared);
    tile.Attend(KeysOf(args, plan, item, kRows), guard);
    tile.Finish(plan, splits);
  }
  if (plan.alarm != nullptr) Clear(*plan.alarm);
}

bool HasFewRows(const Attention::Args& args) {
  return int64_t{args.max_queries} * args.group_size() <= 2 * kSide;
}

auto KernelFor(const Attention::Args& args) {
  return HasFewRows(args) ? AttentionKernel<1> : AttentionKernel<4>;
}

SplitResults SplitResultsFor(const Attention::Args& args, int num_splits) {
  if (num_splits == 1) return {};
  const auto batch = static_cast<int>(args.batch);
  return {args, args.value_dim, batch, batch * num_splits};
}

// Splits the keys if that helps to make `room` items.
Plan MakePlan(const Context& context, const Attention::Args& args, int64_t room) {
  const int tile_rows = HasFewRows(args) ? RowTile<1>::kRows : RowTile<4>::kRows;
  const int64_t group = args.group_size();
  Plan plan{};
  plan.num_row_tiles = args.batch * CeilDiv<int64_t>(args.max_queries * group, tile_rows);
  plan.num_slices = CeilDiv(args.value_dim, kSliceDims);
  const int64_t columns = int64_t{args.num_kv_heads} * plan.num_slices;
  const auto useful_splits = static_cast<int>(std::clamp<int64_t>(
      room / (plan.num_row_tiles * columns), 1, std::max(args.max_keys / (2 * kTileKeys), 1)));
  plan.num_splits = MostThatFitScratch(
      context, useful_splits, [&](int count) { return SplitResultsFor(args, count).size_bytes(); });
  if (args.query_offsets && plan.num_splits == 1) {
    plan.num_row_tiles = args.query_tokens * group / tile_rows + args.batch;
  }
  plan.num_items = plan.num_row_tiles * columns * plan.num_splits;
  return plan;
}

bool GeneralAttention(const Context& context, const Attention::Args& args) {
  constexpr int64_t kBlocksToFillAnSm = 4;
  const Plan plan = MakePlan(context, args, kBlocksToFillAnSm * FactsOf(context).multiprocessors);
  SplitResults splits = SplitResultsFor(args, plan.num_splits);
  const Scratch scratch(context, splits.size_bytes());
  splits.PlaceAt(scratch.data());
  Launch(context, KernelFor(args), {GridFor(plan.num_items), kThreads}, args, plan, splits,
         IndexGuard(context));
  if (plan.num_splits > 1) MergeSplits(context, args, splits);
  return true;
}

INFINI_OPS_GPU_KERNEL(Attention, GeneralAttention, Level::kPortable,
                      Features(kFloats, kFloat8s, attention::kAddressing, attention::kScoring,
                               attention::kMasks, attention::kFinishing,
                               Attention::Feature::kFloat8Queries));

}  // namespace
}  // namespace general

void RedoTilesWithNans(const Context& context, const Attention::Args& args, NanAlarm* alarm) {
  general::Plan plan = general::MakePlan(context, args, /*room=*/0);
  plan.redoes_nans = true;
  plan.alarm = alarm;
  // No more blocks than start at once, since they nearly always have nothing to do.
  const int64_t blocks = std::min<int64_t>(plan.num_items, 2 * FactsOf(context).multiprocessors);
  Launch(context, general::KernelFor(args), {GridFor(blocks), general::kThreads}, args, plan, {},
         IndexGuard(context));
}

}  // namespace infini::ops::gpu
