// Takes interleaved elements apart.

#pragma once

#include <utility>

#include "cpu/base/simd/vector.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

struct Unzipped {
  Vector even, odd;
};

template <int... kLane>
INFINI_OPS_SIMD_INLINE Unzipped Unzip(Vector a, Vector b,
                                      std::integer_sequence<int, kLane...> /*all*/) {
  return {Shuffle<(2 * kLane)...>(a, b), Shuffle<(2 * kLane + 1)...>(a, b)};
}

// The even and the odd lanes of `a` followed by `b`.
INFINI_OPS_SIMD_INLINE Unzipped Unzip(Vector a, Vector b) {
  return Unzip(a, b, std::make_integer_sequence<int, kLanes>{});
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
