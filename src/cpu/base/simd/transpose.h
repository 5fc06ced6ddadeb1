// Transposition, a square of vectors at a time.

#pragma once

#include <utility>

#include "cpu/base/simd/memory.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace simd_detail {

// Exchanges the off-diagonal squares of side `kSide`, then those of half that side.
template <int kSide, typename V, int... kLane>
INFINI_OPS_SIMD_INLINE void Transpose(V (&rows)[kLanes], std::integer_sequence<int, kLane...> all) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kSide) != 0) continue;
    const V upper = rows[i];
    const V lower = rows[i + kSide];
    rows[i] = Shuffle<((kLane & kSide) != 0 ? kLanes + kLane - kSide : kLane)...>(upper, lower);
    rows[i + kSide] =
        Shuffle<((kLane & kSide) != 0 ? kLanes + kLane : kLane + kSide)...>(upper, lower);
  }
  if constexpr (kSide > 1) Transpose<kSide / 2>(rows, all);
}

}  // namespace simd_detail

// Lane `j` of row `i` becomes lane `i` of row `j`.
template <typename V>
INFINI_OPS_SIMD_INLINE void Transpose(V (&rows)[kLanes]) {
  simd_detail::Transpose<kLanes / 2>(rows, std::make_integer_sequence<int, kLanes>{});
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
