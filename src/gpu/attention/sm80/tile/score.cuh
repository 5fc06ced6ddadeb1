#pragma once

// The shared score, for the products of 16 rows in tensor-core accumulators.

#include <cstdint>

#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/attention/softmax_state.cuh"
#include "primitives/attention/attention.h"
#include "primitives/attention/score.h"

namespace infini::ops::gpu::prefill {

// Turns products into scores in natural units, up to the mask. Only ALiBi reads `rows`.
template <typename Math, int kCount>
__device__ __forceinline__ void ScoreProducts(float (&scores)[kCount], const Attention::Args& args,
                                              const attention::Sequence& sequence, LaneRows rows,
                                              int first_key, float scale) {
  const auto lane_distance = [&](int row) {
    return static_cast<float>(rows.at[row].query + sequence.diagonal - first_key - LaneColumn());
  };
  const float slopes[2] = {args.alibi_slopes.At(sequence.index, rows.at[0].head, 0),
                           args.alibi_slopes.At(sequence.index, rows.at[1].head, 0)};
  attention::ApplyScore<Math>(
      scores, args, scale, [&](int i) { return slopes[RowOf(i)]; },
      [&](int i) { return lane_distance(RowOf(i)) - static_cast<float>(ColumnOf(i)); });
}

// The mask holds bool, fp32 or `T`, the dtype of the queries, and its keys are contiguous. Idle
// rows, whose scores go unused, read the last query's mask. It is read a few elements at a time,
// and only they depend on its dtype: anything more would spill the accumulators.
template <typename T, int kCount>
__device__ __forceinline__ void ApplyMask(float (&scores)[kCount], const Attention::Args& args,
                                          const attention::Sequence& sequence, LaneRows rows,
                                          int first_key) {
  constexpr int kRowCount = kCount / 2, kBatch = kRowCount % 8 == 0 ? 8 : 4;
  const int lane_key = first_key + LaneColumn();
  const int keys_left = sequence.num_keys - lane_key;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = min(rows.at[row].query, sequence.num_queries - 1);
    const int64_t offset = args.mask.Offset(sequence.index, query, rows.at[row].head) + lane_key;
#pragma unroll
    for (int first = 0; first < kRowCount; first += kBatch) {
      const auto index = [&](int i) { return (first + i) / 2 * 4 + 2 * row + i % 2; };
      float biases[kBatch];
      const auto load = [&](auto zero) {
        const auto* const mask = static_cast<const decltype(zero)*>(args.mask.data) + offset;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int column = ColumnOf(index(i));
          biases[i] = attention::Masked(0.0F, column < keys_left ? mask[column] : zero);
        }
      };
      if (args.mask_dtype == DataType::kBool) {
        load(uint8_t{});
      } else if (args.mask_dtype == DataType::kFloat32) {
        load(0.0F);
      } else {
        load(T{});
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float& score = scores[index(i)];
        score = attention::Masked(score, biases[i]);
        asm volatile("" : "+f"(score));  // Or the compiler puts this off to the end.
      }
    }
  }
}

}  // namespace infini::ops::gpu::prefill
