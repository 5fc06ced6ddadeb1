#pragma once

// The shared score, for the products of 16 queries in tensor-core accumulators.

#include "gpu/attention/sm80/tile/schedule.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/attention/softmax_state.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

// Turns products into scores in natural units, up to the mask.
template <int kCount>
__device__ __forceinline__ void ScoreProducts(float (&scores)[kCount], const Attention::Args& args,
                                              const Tile& tile, Strip rows, int first_key) {
  const attention::Sequence& sequence = tile.sequence;
  const auto lane_distance = static_cast<float>(rows.first_query + LaneRow(0) + sequence.diagonal -
                                                first_key - LaneColumn());
  attention::ApplyScore<AttentionMath>(
      scores, args, attention::ScaleOf(args, tile.kv_head),
      [&](int /*i*/) { return args.alibi_slopes.At(sequence.index, rows.head, 0); },
      [&](int i) { return lane_distance + static_cast<float>(8 * RowOf(i) - ColumnOf(i)); });
}

}  // namespace infini::ops::gpu::prefill
