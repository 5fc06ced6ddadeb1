#pragma once

// One row of an item, a (query, head) pair: its scores, and where its result goes.

#include <cmath>
#include <cstdint>

#include "core/float_formats.h"
#include "gpu/attention/general/schedule.cuh"
#include "gpu/attention/softmax_state.cuh"
#include "gpu/attention/split.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::general {

struct Row {
  bool exists;
  int query;
  int head;
};

__device__ inline Row RowOf(const Attention::Args& args, const Item& item, int row_in_tile) {
  const int64_t row = item.first_row + row_in_tile;
  const int64_t query = row / args.group_size();
  const int head = static_cast<int>(row - query * args.group_size());
  return {query < item.sequence.num_queries, static_cast<int>(query),
          item.kv_head * args.group_size() + head};
}

// All loads come first, so that they wait together.
template <typename Element, int kCount, typename KeyOf>
__device__ __forceinline__ void ApplyMask(float (&scores)[kCount], const Element* row,
                                          int64_t key_stride, attention::KeyRange visible,
                                          const KeyOf& key_of) {
  Element elements[kCount] = {};
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    if (visible.Contains(key_of(c))) elements[c] = row[key_of(c) * key_stride];
  }
#pragma unroll
  for (int c = 0; c < kCount; ++c) scores[c] = attention::Masked(scores[c], elements[c]);
}

// Turns the products with the keys `key_of(c)` into scores, which are -inf for hidden keys.
template <int kCount, typename KeyOf>
__device__ __forceinline__ void Score(float (&scores)[kCount], const Attention::Args& args,
                                      const Item& item, const Row& row, const KeyOf& key_of) {
  const attention::Sequence& sequence = item.sequence;
  attention::ApplyScore<AttentionMath>(
      scores, args, attention::ScaleOf(args, item.kv_head),
      [&](int /*c*/) { return args.alibi_slopes.At(sequence.index, row.head, 0.0F); },
      [&](int c) { return static_cast<float>(row.query + sequence.diagonal - key_of(c)); });
  const attention::KeyRange visible =
      row.exists ? args.VisibleKeys(sequence, row.query) : attention::KeyRange{};
  if (args.mask.data != nullptr) {
    const auto apply = [&](auto zero) {
      const auto* elements = args.mask.Row<decltype(zero)>(sequence.index, row.query, row.head);
      ApplyMask(scores, elements, args.mask.dim_stride, visible, key_of);
    };
    if (args.mask_dtype == DataType::kBool) apply(uint8_t{});
    if (args.mask_dtype == DataType::kFloat32) apply(0.0F);
    if (args.mask_dtype == DataType::kFloat16) apply(Half{});
    if (args.mask_dtype == DataType::kBFloat16) apply(BFloat16{});
  }
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    if (!visible.Contains(key_of(c))) scores[c] = -INFINITY;
  }
}

// Finishes the quad at `dim` of a row, or leaves it for the merge if the keys are split.
__device__ inline void StoreResult(const Attention::Args& args, const Plan& plan,
                                   const SplitResults& splits, const Item& item, const Row& row,
                                   int dim, const PartialAttention& result) {
  if (!row.exists || dim >= args.value_dim) return;
  const attention::Sequence& sequence = item.sequence;
  if (plan.num_splits == 1) {
    result.Store(args, sequence.index, sequence.first_query + row.query, row.head, item.kv_head,
                 dim);
    return;
  }
  const int part = static_cast<int>(sequence.index) * plan.num_splits + item.split;
  const int at = splits.RowOf(part, row.query, row.head);
  splits.quads(at)[dim / Quad::kSize] = result.quad;
  if (dim == 0) splits.softmax(at) = result.softmax;
}

}  // namespace infini::ops::gpu::general
