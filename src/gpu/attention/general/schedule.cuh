#pragma once

// Which rows, keys and value dimensions each block takes, in the general and the fp32 kernel.

#include <cstdint>

#include "core/strided.h"
#include "gpu/attention/general/plan.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::general {

// One block's share.
struct Item {
  attention::Sequence sequence;
  int64_t first_row;
  int kv_head;
  int first_dim;
  int split;
};

// The first row tile of a ragged sequence. A spare tile for each keeps them apart without a scan.
__device__ inline int64_t FirstRaggedTile(const Attention::Args& args, int64_t sequence,
                                          int tile_rows) {
  const int64_t offset = attention::Min(attention::Max<int64_t>(args.query_offsets.At(sequence), 0),
                                        args.query_tokens);
  return offset * args.group_size() / tile_rows + sequence;
}

__device__ inline Item FindItem(const Attention::Args& args, const Plan& plan, int64_t number,
                                int tile_rows, const IndexGuard& guard) {
  Item item;
  item.kv_head = static_cast<int>(number % args.num_kv_heads);
  number /= args.num_kv_heads;
  item.first_dim = static_cast<int>(number % plan.num_slices) * kSliceDims;
  number /= plan.num_slices;
  item.split = static_cast<int>(number % plan.num_splits);
  // Under a causal mask the last tiles are the longest, so they start first.
  const int64_t tile = plan.num_row_tiles - 1 - number / plan.num_splits;

  const int64_t tiles_per_sequence = plan.num_row_tiles / args.batch;
  int64_t index = tile / tiles_per_sequence;
  int64_t first_tile = index * tiles_per_sequence;
  if (args.query_offsets && plan.num_splits == 1) {
    index = 0;
    for (int64_t past = args.batch; past - index > 1;) {
      const int64_t middle = (index + past) / 2;
      if (FirstRaggedTile(args, middle, tile_rows) <= tile) {
        index = middle;
      } else {
        past = middle;
      }
    }
    first_tile = FirstRaggedTile(args, index, tile_rows);
  }
  item.sequence = args.Resolve(index);
  item.first_row = (tile >= first_tile ? tile - first_tile : plan.num_row_tiles) * tile_rows;
  // By number, since the search may pass over a sequence whose offsets are out of order.
  if (threadIdx.x == 0 && tile < args.batch) guard.Report(args.Resolve(tile).bad);
  return item;
}

// The keys that this block walks: those its rows can see, or an equal part of them.
__device__ inline attention::KeyRange KeysOf(const Attention::Args& args, const Plan& plan,
                                             const Item& item, int tile_rows) {
  const int first = static_cast<int>(item.first_row / args.group_size());
  const int last = static_cast<int>((item.first_row + tile_rows - 1) / args.group_size());
  const attention::KeyRange keys =
      args.VisibleKeys(item.sequence, first, attention::Min(last, item.sequence.num_queries - 1));
  const int share = RoundUp(CeilDiv(keys.end - keys.begin, plan.num_splits), kTileKeys);
  const int begin = keys.begin + item.split * share;
  return {begin, attention::Max(begin, attention::Min(begin + share, keys.end))};
}

// Tells the merge of the item's sequence, if it is split. Thread 0 must call.
__device__ inline void ListSplitSequence(const Plan& plan, const Item& item,
                                         const SplitResults& splits) {
  const bool is_first =
      item.first_row == 0 && item.kv_head == 0 && item.first_dim == 0 && item.split == 0;
  if (plan.num_splits == 1 || !is_first || threadIdx.x != 0) return;
  const int first_part = static_cast<int>(item.sequence.index) * plan.num_splits;
  splits.sequence(item.sequence.index) = {item.sequence, first_part, plan.num_splits};
}

}  // namespace infini::ops::gpu::general
