#pragma once

// What can come between the scores and the softmax: any scale, a soft cap, ALiBi and a mask.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"
#include "gpu/nvidia/prefill/softmax.cuh"
#include "ops/attention.h"

namespace infini::ops::gpu::prefill {

inline bool CanApplyMask(const Attention::Args& args) {
  const bool known_dtype = args.mask_dtype == DataType::kBool ||
                           args.mask_dtype == DataType::kFloat32 || args.mask_dtype == args.dtype;
  return args.mask.data == nullptr || (known_dtype && args.mask.dim_stride == 1);
}

/// Queries past the end, whose scores go unused, read the last one's mask.
template <typename Element, int kCount>
__device__ __forceinline__ void ApplyMask(float (&scores)[kCount], const Attention::Args& args,
                                          const attention::Sequence& sequence, Strip rows,
                                          int first_key) {
  const int lane_key = first_key + LaneColumn();
  const auto mask_row = [&](int row) {
    const int query = min(rows.first_query + LaneRow(row), sequence.num_queries - 1);
    return args.mask.Row<const Element>(sequence.index, query, rows.head) + lane_key;
  };
  const Element* const mask[2] = {mask_row(0), mask_row(1)};
  const int keys_left = sequence.num_keys - lane_key;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Element element = ColumnOf(i) < keys_left ? mask[RowOf(i)][ColumnOf(i)] : Element{};
    if constexpr (std::is_same_v<Element, uint8_t>) {
      if (element == 0) scores[i] = -INFINITY;
    } else {
      const float bias = ToFloat(element);
      scores[i] = bias == -INFINITY ? bias : scores[i] + bias;
    }
  }
}

/// Turns products into scores in natural units. `T` is the dtype of the queries.
template <typename T, int kCount>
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
  if (args.mask.data == nullptr) return;
  if (args.mask_dtype == DataType::kBool) {
    ApplyMask<uint8_t>(scores, args, sequence, rows, first_key);
  } else if (args.mask_dtype == DataType::kFloat32) {
    ApplyMask<float>(scores, args, sequence, rows, first_key);
  } else {
    ApplyMask<T>(scores, args, sequence, rows, first_key);
  }
}

/// Which of a lane's columns any of the warp's queries sees. The values of the others are left out
/// of the product: padding may hold NaN, which a weight of 0 does not hide.
class SeenColumns {
 public:
  static SeenColumns __device__ All() { return SeenColumns(~0U); }

  template <int kRowTiles, int kCount>
  static __device__ __forceinline__ SeenColumns In(const float (&scores)[kRowTiles][kCount]) {
    static_assert(kCount / 2 <= 32);
    uint32_t bits = 0;
#pragma unroll
    for (int column = 0; column < kCount / 2; ++column) {
      const int i = column / 2 * 4 + column % 2;
      bool seen = false;
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        seen |= (scores[m][i] != -INFINITY) | (scores[m][i + 2] != -INFINITY);
      }
      if (seen) bits |= 1U << column;
    }
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) bits |= __shfl_xor_sync(kAllLanes, bits, lanes);
    return SeenColumns(bits);
  }

  /// The bits to keep of the lane's pair of values among the 8 keys from `key` on.
  __device__ __forceinline__ uint32_t PairMask(int key) const {
    const uint32_t pair = bits_ >> key / 4;
    return ((pair & 1) != 0 ? 0xffffU : 0) | ((pair & 2) != 0 ? 0xffff0000U : 0);
  }

 private:
  __device__ explicit SeenColumns(uint32_t bits) : bits_(bits) {}

  uint32_t bits_;
};

}  // namespace infini::ops::gpu::prefill
