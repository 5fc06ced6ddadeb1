#pragma once

// From a warp's accumulators to `out` and `lse`. It takes two steps, so that the softmax can start
// on the next tile while the last product of this one is in flight.

#include <cstdint>

#include "gpu/attention/sm80/tile/schedule.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

// Writes a row's log-sum-exp, if it is wanted, and gives the factor on its sums.
__device__ __forceinline__ float FinishRow(const Attention::Args& args, const Tile& tile,
                                           QueryHead row, SoftmaxState state, float sink,
                                           float value_scale) {
  const attention::Sequence& sequence = tile.sequence;
  if (tile.has_bad_page) state.sum = 0;
  const FinishedRow finished(state, sink, value_scale);
  if (args.lse.data != nullptr && LaneColumn() == 0 && row.query < sequence.num_queries) {
    *args.lse.Row<float>(sequence.index, sequence.first_query + row.query, row.head) =
        finished.LogSumExp();
  }
  return finished.Output(1.0F);
}

// Neighbouring lanes trade pairs, so that each store fills whole 32-byte sectors.
template <typename T, int kCount>
__device__ __forceinline__ void StoreRows(const Attention::Args& args,
                                          const attention::Sequence& sequence, LaneRows rows,
                                          const float (&factors)[2], float (&output)[kCount]) {
  // A row that saw no key is zeros, whatever its neighbours saw.
  if (__any_sync(kAllLanes, factors[0] == 0 || factors[1] == 0)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] = factors[RowOf(i)] == 0 ? 0 : output[i];
  }
  const bool odd = threadIdx.x % 2 != 0;
  int column = LaneColumn() + (odd ? 6 : 0);
  asm volatile("" : "+r"(column));  // Or each store works out its address anew, behind a branch.
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const auto [query, head] = rows.at[row];
    T* const out = args.out.Row<T>(sequence.index, sequence.first_query + query, head) + column;
    const int columns_left = query < sequence.num_queries ? args.value_dim - column : 0;
    const auto pair = [&](int i) {
      return PackPair<T>(output[i] * factors[row], output[i + 1] * factors[row]);
    };
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const uint32_t left = pair(i + 2 * row);
      const uint32_t right = pair(i + 2 * row + 4);
      const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      const uint2 four = {odd ? traded : left, odd ? right : traded};
      if (ColumnOf(i) < columns_left) *reinterpret_cast<uint2*>(out + ColumnOf(i)) = four;
    }
  }
}

// Whether this lane's sums of a row hold a NaN, or infinities of both signs.
template <int kCount>
__device__ __forceinline__ bool HasNan(const float (&output)[kCount], int row) {
  float totals[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (RowOf(i) == row) totals[i % 2] += output[i];
  }
  return isnan(totals[0] + totals[1]);
}

}  // namespace infini::ops::gpu::prefill
