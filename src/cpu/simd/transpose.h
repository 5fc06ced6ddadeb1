// Transposition of a square of vectors.

#pragma once

#include <utility>

#include "cpu/simd/vector.h"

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
    rows[i] = __builtin_shufflevector(upper, lower,
                                      ((kLane & kSide) != 0 ? kLanes + kLane - kSide : kLane)...);
    rows[i + kSide] = __builtin_shufflevector(
        upper, lower, ((kLane & kSide) != 0 ? kLanes + kLane : kLane + kSide)...);
  }
  if constexpr (kSide > 1) Transpose<kSide / 2>(rows, all);
}

}  // namespace simd_detail

/// Lane `j` of row `i` becomes lane `i` of row `j`.
template <typename V>
INFINI_OPS_SIMD_INLINE void Transpose(V (&rows)[kLanes]) {
  simd_detail::Transpose<kLanes / 2>(rows, std::make_integer_sequence<int, kLanes>{});
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
