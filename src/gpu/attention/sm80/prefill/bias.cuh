#pragma once

// What can come between the products and the mask: any scale, a soft cap and ALiBi.

#include <cmath>

#include "gpu/attention/sm80/tile/schedule.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

// Turns products into scores in natural units.
template <int kCount>
__device__ __forceinline__ void ApplyBias(float (&scores)[kCount], const Attention::Args& args,
                                          const Tile& tile, Strip rows, int first_key) {
  const attention::Sequence& sequence = tile.sequence;
  const float scale = args.scale * args.k_scale.At(0, tile.kv_head, 1);
  if (args.softcap > 0) {
    const float to_cap = scale / args.softcap;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = args.softcap * tanhf(scores[i] * to_cap);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] *= scale;
  }
  if (args.alibi_slopes.data != nullptr) {
    const float slope = args.alibi_slopes.At(sequence.index, rows.head, 0);
    const auto distance = static_cast<float>(rows.first_query + LaneRow(0) + sequence.diagonal -
                                             first_key - LaneColumn());
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] -= slope * fabsf(distance + static_cast<float>(8 * RowOf(i) - ColumnOf(i)));
    }
  }
}

}  // namespace infini::ops::gpu::prefill
