// Transposition, a square of vectors at a time.

#pragma once

#include <utility>

#include "cpu/base/simd/memory.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace simd_detail {

// The odd runs of `kSide` lanes of `upper` change places with the even ones of `lower`.
template <int kSide, typename V, int... kLane>
INFINI_OPS_SIMD_INLINE void Exchange(V& upper, V& lower,
                                     std::integer_sequence<int, kLane...> /*all*/) {
  const V even = Shuffle<((kLane & kSide) != 0 ? kLanes + kLane - kSide : kLane)...>(upper, lower);
  lower = Shuffle<((kLane & kSide) != 0 ? kLanes + kLane : kLane + kSide)...>(upper, lower);
  upper = even;
}

using AllLanes = std::make_integer_sequence<int, kLanes>;

}  // namespace simd_detail

// Lane `j` of row `i` becomes lane `i` of row `j`.
template <int kSide = kLanes / 2, typename V>
INFINI_OPS_SIMD_INLINE void Transpose(V (&rows)[kLanes]) {
  // Exchanges the off-diagonal squares of side `kSide`, then those of half that side.
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kSide) == 0)
      simd_detail::Exchange<kSide>(rows[i], rows[i + kSide], simd_detail::AllLanes{});
  }
  if constexpr (kSide > 1) Transpose<kSide / 2>(rows);
}

// Lane `i` of the result combines the lanes of `rows[i]`, which are overwritten.
template <auto kCombine, int kSide = kLanes / 2, typename V>
INFINI_OPS_SIMD_INLINE V ReduceEach(V (&rows)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < kSide; ++i) {
    simd_detail::Exchange<kSide>(rows[i], rows[i + kSide], simd_detail::AllLanes{});
    rows[i] = kCombine(rows[i], rows[i + kSide]);
  }
  if constexpr (kSide > 1) return ReduceEach<kCombine, kSide / 2>(rows);
  return rows[0];
}

// Copies the columns of `source` to the rows of `target`. Both are padded to whole squares.
inline void TransposeWords(const float* source, int64_t source_stride, int64_t rows,
                           int64_t columns, float* target, int64_t target_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vector square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = Load(source + (row + i) * source_stride + column);
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        Store(target + (column + i) * target_stride + row, square[i]);
      }
    }
  }
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
