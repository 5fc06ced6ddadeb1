#pragma once

// How the general and the fp32 kernel cut a call into items: a tile of a sequence's rows, a KV
// head, a slice of the value dimension, and a split of the keys.

#include <algorithm>
#include <cstdint>

#include "core/strided.h"
#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/split.cuh"
#include "gpu/base/scratch.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::general {

inline constexpr int kSliceDims = 128;
inline constexpr int kTileKeys = 64;

// `num_items` is the product of the other counts and the KV heads.
struct Plan {
  int64_t num_items;
  int64_t num_row_tiles;  // Of all sequences.
  int num_slices;
  int num_splits;
  bool redoes_nans;  // Only the tiles of `out` that hold a NaN.
  NanAlarm* alarm;
};

inline SplitResults SplitResultsFor(const Attention::Args& args, int num_splits) {
  if (num_splits == 1) return {};
  const auto batch = static_cast<int>(args.batch);
  return {args, args.value_dim, batch, batch * num_splits};
}

// Splits the keys if that helps to make `room` items.
inline Plan MakePlan(const Context& context, const Attention::Args& args, int tile_rows,
                     int64_t room) {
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

// Calls `launch(plan, splits)` for enough items to fill the device, and merges what it has split.
template <typename LaunchItems>
void RunInSplits(const Context& context, const Attention::Args& args, int tile_rows,
                 const LaunchItems& launch) {
  constexpr int64_t kBlocksToFillAnSm = 4;
  const Plan plan =
      MakePlan(context, args, tile_rows, kBlocksToFillAnSm * FactsOf(context).multiprocessors);
  SplitResults splits = SplitResultsFor(args, plan.num_splits);
  const Scratch scratch(context, splits.size_bytes());
  splits.PlaceAt(scratch.data());
  launch(plan, splits);
  if (plan.num_splits > 1) MergeSplits(context, args, splits);
}

}  // namespace infini::ops::gpu::general
