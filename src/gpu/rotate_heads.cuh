#pragma once

// A thread turns one group of a head: `kSize` pairs, held in two vectors.
//
// Those vectors are half of the turning width apart in both styles, so that a warp's accesses are
// contiguous. In the NeoX style they are the two sides of the pairs; interleaved, each holds whole
// pairs. Only a group of one interleaved pair is two neighbours.

#include <cstdint>

#include "core/ranked_view.h"
#include "gpu/index_guard.h"
#include "gpu/items.cuh"
#include "gpu/vector.cuh"
#include "ops/rotate_heads.h"

namespace infini::ops::gpu {

// Whether groups may have the size of a vector.
inline bool HasVectors(const RotateHeads::Args& args) {
  const auto size = static_cast<std::int64_t>(kVectorBytes / args.query.element_size());
  const auto angle_bytes = static_cast<std::int64_t>(size / 2 * args.cos.element_size());
  bool is_aligned = Dim(args.cos, 1) % size == 0 && args.cos.dtype() != DataType::kFloat64 &&
                    HasAlignedRows(args.cos, angle_bytes) && HasAlignedRows(args.sin, angle_bytes);
  for (const Tensor* heads : {&args.query, &args.query_out, &args.key, &args.key_out}) {
    is_aligned = is_aligned && (heads->numel() == 0 || HasAlignedRows(*heads, kVectorBytes));
  }
  return is_aligned;
}

template <typename T, int kSize>
class Rotation {
 public:
  struct Group {
    Vector<T, kSize> vectors[2];
    std::int64_t columns[2];
  };

  Rotation(const Context& context, const RotateHeads::Args& args)
      : guard_(context, args.positions_name),
        positions_(args.positions),
        query_(args.query),
        query_out_(args.query_out),
        key_(args.key),
        key_out_(args.key_out),
        cos_(args.cos),
        sin_(args.sin),
        table_dtype_(args.cos.dtype()),
        max_position_(Dim(args.cos, 0)),
        pairs_(Dim(args.cos, 1)),
        query_heads_(Dim(args.query, 2)),
        sine_sign_(args.inverse ? -1 : 1),
        is_neox_(args.is_neox) {}

  // Heads count through the query's and on through the key's. Gives what the output now holds, or
  // if the position is out of range, the input.
  __device__ __forceinline__ Group Turn(std::int64_t entry, std::int64_t step, std::int64_t head,
                                        std::int64_t group_index) const {
    const std::int64_t position = positions_(entry, step);
    const bool is_key = head >= query_heads_;
    const auto at = [&](const auto& query, const auto& key, std::int64_t column) {
      if (is_key) return key.At(entry, step, head - query_heads_) + Step(key, column);
      return query.At(entry, step, head) + Step(query, column);
    };
    const bool are_neighbours = kSize == 1 && !is_neox_;
    Group group;
    group.columns[0] = group_index * (are_neighbours ? 2 : kSize);
    group.columns[1] = group.columns[0] + (are_neighbours ? 1 : pairs_);
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      group.vectors[v] = Vector<T, kSize>::Load(at(query_, key_, group.columns[v]));
    }
    if (!guard_.Check(position, max_position_)) return group;

    float cos[kSize], sin[kSize];
    LoadAngles(position, group_index * kSize, cos, sin);
    if (kSize == 1 || is_neox_) {
      TurnPairs<true>(group, cos, sin);
    } else {
      TurnPairs<false>(group, cos, sin);
    }
#pragma unroll
    for (int v = 0; v < 2; ++v) group.vectors[v].Store(at(query_out_, key_out_, group.columns[v]));
    return group;
  }

 private:
  template <typename View>
  __device__ __forceinline__ static std::int64_t Step(const View& view, std::int64_t column) {
    return kSize == 1 ? column * view.strides[3] : column;
  }

  __device__ __forceinline__ void LoadAngles(std::int64_t position, std::int64_t column,
                                             float (&cos)[kSize], float (&sin)[kSize]) const {
    if constexpr (kSize == 1) {
      cos[0] = LoadFloat(cos_.data, table_dtype_, cos_.Offset(position, column));
      sin[0] = LoadFloat(sin_.data, table_dtype_, sin_.Offset(position, column));
    } else {
      constexpr int kHalf = kSize / 2;
      const std::int64_t first = is_neox_ ? column : column / 2;
      const std::int64_t gap = is_neox_ ? kHalf : pairs_ / 2;
      const auto load = [&](auto zero) {
        using Angle = decltype(zero);
        const Angle* const cos_row = static_cast<const Angle*>(cos_.data) + cos_.Offset(position);
        const Angle* const sin_row = static_cast<const Angle*>(sin_.data) + sin_.Offset(position);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto cosines = Vector<Angle, kHalf>::Load(cos_row + first + half * gap);
          const auto sines = Vector<Angle, kHalf>::Load(sin_row + first + half * gap);
#pragma unroll
          for (int i = 0; i < kHalf; ++i) {
            cos[half * kHalf + i] = ToFloat(cosines[i]);
            sin[half * kHalf + i] = ToFloat(sines[i]);
          }
        }
      };
      if (table_dtype_ == DataType::kFloat32) return load(0.0F);
      table_dtype_ == DataType::kBFloat16 ? load(BFloat16{}) : load(Half{});
    }
  }

  // Each product is spelled out, so that no compiler fuses them differently in two kernels.
  template <bool kAcrossVectors>
  __device__ __forceinline__ void TurnPairs(Group& group, const float (&cos)[kSize],
                                            const float (&sin)[kSize]) const {
    float values[2][kSize];
    group.vectors[0].ToFloats(values[0]);
    group.vectors[1].ToFloats(values[1]);
#pragma unroll
    for (int pair = 0; pair < kSize; ++pair) {
      const int first = kAcrossVectors ? pair : 2 * pair;
      const int second = first + (kAcrossVectors ? kSize : 1);
      float& x = values[first / kSize][first % kSize];
      float& y = values[second / kSize][second % kSize];
      const float sine = sine_sign_ * sin[pair];
      const float turned_x = fmaf(x, cos[pair], -(y * sine));
      y = fmaf(y, cos[pair], x * sine);
      x = turned_x;
    }
    group.vectors[0] = Vector<T, kSize>::FromFloats(values[0]);
    group.vectors[1] = Vector<T, kSize>::FromFloats(values[1]);
  }

  IndexGuard guard_;
  IndexView<2> positions_;
  RankedView<const T, 4> query_;
  RankedView<T, 4> query_out_;
  RankedView<const T, 4> key_;
  RankedView<T, 4> key_out_;
  RankedView<const void, 2> cos_, sin_;
  DataType table_dtype_;
  std::int64_t max_position_;
  std::int64_t pairs_;
  std::int64_t query_heads_;
  float sine_sign_;
  bool is_neox_;
};

}  // namespace infini::ops::gpu
