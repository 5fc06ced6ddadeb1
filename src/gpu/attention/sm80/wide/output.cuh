#pragma once

// From a warp's accumulators, 16 rows by 256 columns, to `out` and `lse` or to its piece's part.

#include <cstdint>

#include "gpu/attention/sm80/wide/call.cuh"
#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/vector.cuh"

namespace infini::ops::gpu::wide {

template <typename T, int kRow>
__device__ __forceinline__ void StoreRow(const Call& call, const Piece& piece, int first_row,
                                         int half, const float (&sums)[kHalfDims / 2],
                                         SoftmaxState state) {
  const Attention::Args& args = call.args;
  const RowTile tile(call.plan);
  const Row row = tile.At(call.plan, first_row + prefill::LaneRow(kRow));
  const bool exists = row.query < piece.band.num_queries;
  if (!__any_sync(kAllLanes, exists)) return;
  const bool leads = exists && half == 0 && Lane() % 4 == 0;
  if (call.alarm != nullptr) {
    float total = 0;
#pragma unroll
    for (int i = 2 * kRow; i < kHalfDims / 2; i += 4) total += sums[i] + sums[i + 1];
    if (exists && isnan(total)) call.alarm->is_raised = 1;
  }

  if (piece.part != Piece::kWholeBand) {
    // A part's rows are all `kMaxValueDims` wide.
    const int at = call.splits.RowOf(piece.part, row.query, row.head);
    if (leads) call.splits.softmax(at) = state;
    auto* const pairs =
        reinterpret_cast<float2*>(call.splits.quads(at)) + half * kHalfDims / 2 + Lane() % 4;
    if (!exists) return;
#pragma unroll
    for (int i = 2 * kRow; i < kHalfDims / 2; i += 4)
      pairs[AccumulatorColumnStep(i) / 2] = {sums[i], sums[i + 1]};
    return;
  }

  const FinishedRow finished(state, args.sinks.At(row.head), args.v_scale.At(0, tile.kv_head, 1));
  const int64_t token = piece.band.first_query + row.query;
  if (leads && args.lse.data != nullptr) {
    *args.lse.Row<float>(piece.band.index, token, row.head) = finished.LogSumExp();
  }
  // Neighbouring lanes trade pairs, so that each store fills whole 32-byte sectors.
  const bool odd = Lane() % 2 != 0;
  const int dim = half * kHalfDims + AccumulatorColumn(0) + (odd ? 6 : 0);
  const int dims_left = exists ? args.value_dim - dim : 0;
  T* const out = args.out.Row<T>(piece.band.index, token, row.head) + dim;
  const float factor = finished.Output(1.0F);
  const auto pair = [&](int i) {
    return finished.is_empty() ? 0 : PackPair<T>(sums[i] * factor, sums[i + 1] * factor);
  };
#pragma unroll
  for (int i = 2 * kRow; i < kHalfDims / 2; i += 8) {
    const uint32_t left = pair(i), right = pair(i + 4);
    const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
    const uint2 four = {odd ? traded : left, odd ? right : traded};
    if (AccumulatorColumnStep(i) < dims_left)
      *reinterpret_cast<uint2*>(out + AccumulatorColumnStep(i)) = four;
  }
}

// `states` are those of the lane's two rows.
template <typename T>
__device__ __forceinline__ void StoreHalf(const Call& call, const Piece& piece, int first_row,
                                          int half, const float (&sums)[kHalfDims / 2],
                                          const SoftmaxState (&states)[2]) {
  StoreRow<T, 0>(call, piece, first_row, half, sums, states[0]);
  StoreRow<T, 1>(call, piece, first_row, half, sums, states[1]);
}

}  // namespace infini::ops::gpu::wide
