#pragma once

// From a warp's accumulators, 16 rows by 256 columns, to `out` and `lse` or to its piece's part.

#include "gpu/attention/sm80/tile/output.cuh"
#include "gpu/attention/sm80/wide/call.cuh"
#include "gpu/base/sm80/accumulator.cuh"

namespace infini::ops::gpu::wide {

// `states` are those of the lane's two rows.
template <typename T>
__device__ __forceinline__ void StoreHalf(const Call& call, const Piece& piece, int first_row,
                                          int half, float (&sums)[kHalfDims / 2],
                                          const SoftmaxState (&states)[2]) {
  const Attention::Args& args = call.args;
  const attention::Sequence& band = piece.band;
  const RowTile tile(call.plan);
  const prefill::LaneRows rows = tile.OfLane(call.plan, first_row);
  const auto exists = [&](int row) { return rows.at[row].query < band.num_queries; };
  if (!__any_sync(kAllLanes, exists(0))) return;
  const bool leads = half == 0 && Lane() % 4 == 0;
  if (call.alarm != nullptr &&
      ((exists(0) && prefill::HasNan(sums, 0)) || (exists(1) && prefill::HasNan(sums, 1)))) {
    call.alarm->is_raised = 1;
  }

  if (piece.part != Piece::kWholeBand) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!exists(row)) continue;
      const int at = call.splits.RowOf(piece.part, rows.at[row].query, rows.at[row].head);
      if (leads) call.splits.softmax(at) = states[row];
      // A part's rows are all `kMaxValueDims` wide.
      auto* const pairs =
          reinterpret_cast<float2*>(call.splits.quads(at)) + half * kHalfDims / 2 + Lane() % 4;
#pragma unroll
      for (int i = 2 * row; i < kHalfDims / 2; i += 4) {
        pairs[AccumulatorColumnStep(i) / 2] = {sums[i], sums[i + 1]};
      }
    }
    return;
  }

  float factors[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [query, head] = rows.at[row];
    const FinishedRow finished(states[row], args.sinks.At(head),
                               args.v_scale.At(0, tile.kv_head, 1));
    factors[row] = finished.Output(1.0F);
    if (leads && exists(row) && args.lse.data != nullptr) {
      *args.lse.Row<float>(band.index, band.first_query + query, head) = finished.LogSumExp();
    }
  }
  Attention::Args of_half = args;
  of_half.out.data = static_cast<T*>(args.out.data) + half * kHalfDims;
  of_half.value_dim -= half * kHalfDims;
  prefill::StoreRows<T>(of_half, band, rows, factors, sums);
}

}  // namespace infini::ops::gpu::wide
