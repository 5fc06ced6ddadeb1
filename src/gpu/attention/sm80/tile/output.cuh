#pragma once

// From a warp's accumulators to `out` and `lse`.

#include <cstdint>

#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/tile/schedule.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

// The end of 16 queries. It is taken apart from `Store` so that the softmax can start on the next
// tile while the last product of this one is in flight.
template <typename T>
class FinishedRows {
 public:
  FinishedRows() = default;

  // Writes the log-sum-exp, if it is wanted.
  __device__ __forceinline__ FinishedRows(const Attention::Args& args, const Tile& tile, Strip rows,
                                          const RunningSoftmax& softmax, Temperature temperature,
                                          float sink, float value_scale) {
    const attention::Sequence& sequence = tile.sequence;
    const int query = rows.first_query + LaneRow(0);
    const int64_t token = sequence.first_query + query;
    out_ = args.out.Row<T>(sequence.index, token, rows.head);
    queries_left_ = sequence.num_queries - query;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      SoftmaxState state = softmax.State(row, temperature);
      if (tile.has_bad_page) state.sum = 0;
      const FinishedRow finished(state, sink, value_scale);
      factor_[row] = finished.Output(1.0F);
      if (args.lse.data != nullptr && LaneColumn() == 0 && 8 * row < queries_left_) {
        *args.lse.Row<float>(sequence.index, token + 8 * row, rows.head) = finished.LogSumExp();
      }
    }
  }

  // Neighbouring lanes trade pairs, so that each store fills whole 32-byte sectors.
  template <int kCount>
  __device__ __forceinline__ void Store(const Attention::Args& args, float (&output)[kCount],
                                        NanAlarm* alarm) const {
    // A row that saw no key is zeros, whatever its neighbours saw.
    if (__any_sync(kAllLanes, factor_[0] == 0 || factor_[1] == 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) output[i] = factor_[RowOf(i)] == 0 ? 0 : output[i];
    }
    if (alarm != nullptr) {
      float totals[4] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i % 4] += output[i];
      if (isnan((totals[0] + totals[1]) + (totals[2] + totals[3]))) alarm->is_raised = 1;
    }
    const bool odd = threadIdx.x % 2 != 0;
    const int column = LaneColumn() + (odd ? 6 : 0);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      T* const out = out_ + 8 * row * args.out.token_stride + column;
      const int columns_left = 8 * row < queries_left_ ? args.value_dim - column : 0;
      const auto pair = [&](int i) {
        return PackPair<T>(output[i] * factor_[row], output[i + 1] * factor_[row]);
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

 private:
  T* out_;
  int queries_left_;
  float factor_[2];
};

}  // namespace infini::ops::gpu::prefill
