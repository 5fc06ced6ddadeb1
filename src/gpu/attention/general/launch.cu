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
#include "gpu/attention/general/plan.cuh"
#include "gpu/attention/general/row_tile.cuh"
#include "gpu/attention/general/schedule.cuh"
#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu {
namespace general {
namespace {

using attention::Min;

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
    ListSplitSequence(plan, item, splits);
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

int TileRowsFor(const Attention::Args& args) {
  return HasFewRows(args) ? RowTile<1>::kRows : RowTile<4>::kRows;
}

bool GeneralAttention(const Context& context, const Attention::Args& args) {
  RunInSplits(context, args, TileRowsFor(args), [&](const Plan& plan, const SplitResults& splits) {
    Launch(context, KernelFor(args), {GridFor(plan.num_items), kThreads}, args, plan, splits,
           IndexGuard(context));
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(Attention, GeneralAttention, Level::kPortable,
                      Features(kFloats, kFloat8s, attention::kAddressing, attention::kScoring,
                               attention::kMasks, attention::kFinishing,
                               Attention::Feature::kFloat8Queries));

}  // namespace
}  // namespace general

void RedoTilesWithNans(const Context& context, const Attention::Args& args, NanAlarm* alarm) {
  general::Plan plan = general::MakePlan(context, args, general::TileRowsFor(args), /*room=*/0);
  plan.redoes_nans = true;
  plan.alarm = alarm;
  // No more blocks than start at once, since they nearly always have nothing to do.
  const int64_t blocks = std::min<int64_t>(plan.num_items, 2 * FactsOf(context).multiprocessors);
  Launch(context, general::KernelFor(args), {GridFor(blocks), general::kThreads}, args, plan, {},
         IndexGuard(context));
}

}  // namespace infini::ops::gpu
