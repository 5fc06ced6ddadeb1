#pragma once

// From the products of a warp's 16 rows to their scores.

#include "gpu/attention/sm80/tile/score.cuh"
#include "gpu/attention/sm80/wide/call.cuh"

namespace infini::ops::gpu::wide {

// `common` are the keys that the whole band sees, and `scale` is `ScaleOf` the tile's KV head.
template <typename T, int kCount>
__device__ __forceinline__ void Score(float (&scores)[kCount], const Call& call, const Piece& piece,
                                      int first_row, int first_key, attention::KeyRange common,
                                      float scale) {
  const Attention::Args& args = call.args;
  if (call.folds_scale && first_key >= common.begin && first_key + 2 * kCount <= common.end) return;
  const prefill::LaneRows rows = RowTile(call.plan).OfLane(call.plan, first_row);
  if (!call.folds_scale) {
    prefill::ScoreProducts<AttentionMath>(scores, args, piece.band, rows, first_key, scale);
  }
  if (args.mask.data != nullptr) {
    // The mask counts queries from the start of the sequence.
    attention::Sequence sequence = piece.band;
    sequence.num_queries += piece.queries_before;
    prefill::LaneRows in_sequence = rows;
    for (prefill::QueryHead& row : in_sequence.at) row.query += piece.queries_before;
    prefill::ApplyMask<T>(scores, args, sequence, in_sequence, first_key);
  }
  prefill::HideInvisible(scores, args, piece.band, rows, first_key, common);
}

}  // namespace infini::ops::gpu::wide
