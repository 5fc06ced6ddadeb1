#pragma once

// From the products of a warp's 16 rows to their scores.

#include "gpu/attention/sm80/wide/call.cuh"
#include "gpu/base/sm80/accumulator.cuh"

namespace infini::ops::gpu::wide {

// `common` are the keys that the whole band sees, and `scale` is `ScaleOf` the tile's KV head.
template <int kCount>
__device__ __forceinline__ void Score(float (&scores)[kCount], const Call& call, const Piece& piece,
                                      int first_row, int first_key, attention::KeyRange common,
                                      float scale) {
  const Attention::Args& args = call.args;
  const auto row_at = [&](int row) {
    return RowTile(call.plan).At(call.plan, first_row + prefill::LaneRow(row));
  };
  if (!call.folds_scale) {
    attention::ApplyScore<AttentionMath>(
        scores, args, scale,
        [&](int i) {
          return args.alibi_slopes.At(piece.band.index, row_at(prefill::RowOf(i)).head, 0);
        },
        [&](int i) {
          const int position = row_at(prefill::RowOf(i)).query + piece.band.diagonal;
          return static_cast<float>(position - first_key - AccumulatorColumn(0)) -
                 static_cast<float>(AccumulatorColumnStep(i));
        });
  }
  if (first_key >= common.begin && first_key + 2 * kCount <= common.end) return;
  const attention::KeyRange visible[2] = {args.VisibleKeys(piece.band, row_at(0).query),
                                          args.VisibleKeys(piece.band, row_at(1).query)};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!visible[prefill::RowOf(i)].Contains(first_key + AccumulatorColumn(i))) {
      scores[i] = attention::kNoScore;
    }
  }
}

}  // namespace infini::ops::gpu::wide
