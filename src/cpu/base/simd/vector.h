// The vector types of the CPU level being compiled, and their basic arithmetic.

#pragma once

#include <cstdint>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/float_formats.h"

#define INFINI_OPS_SIMD_INLINE [[gnu::always_inline]] inline

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

// These are compiler vectors: `+ - * /`, comparisons and `v[lane]` work, also with a scalar on one
// side, and `Vector{}` is zero. A comparison gives an `IntVector` of -1 and 0.
using Vector [[gnu::vector_size(kLanes * 4)]] = float;
using IntVector [[gnu::vector_size(kLanes * 4)]] = int32_t;
using BitVector [[gnu::vector_size(kLanes * 4)]] = uint32_t;

inline constexpr float kInfinity = __builtin_huge_valf();

// Subtracting zero, unlike adding it, keeps -0.
INFINI_OPS_SIMD_INLINE Vector Broadcast(float value) { return value - Vector{}; }

// 0, 1, 2, ...
INFINI_OPS_SIMD_INLINE IntVector LaneIndex() {
  IntVector index{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index;
}

INFINI_OPS_SIMD_INLINE Vector Select(IntVector condition, Vector if_true, Vector if_false) {
  return condition ? if_true : if_false;
}

// `v` with every lane from `count` on replaced by `fill`.
INFINI_OPS_SIMD_INLINE Vector KeepFirst(Vector v, int count, float fill) {
  return count >= kLanes ? v : Select(LaneIndex() < count, v, Broadcast(fill));
}

// `a * b + c`, rounded once on the levels that have the instruction.
INFINI_OPS_SIMD_INLINE Vector Fma(Vector a, Vector b, Vector c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// `Max` and `Min` give `b` when either is NaN: `Max(bound, x)` keeps a NaN, `Max(x, bound)` drops
// it.
INFINI_OPS_SIMD_INLINE Vector Max(Vector a, Vector b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_max_ps(a, b);
#elif defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);  // GCC 12 warns about the unmasked form.
#else
  return a > b ? a : b;
#endif
}

INFINI_OPS_SIMD_INLINE Vector Min(Vector a, Vector b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_min_ps(a, b);
#elif defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#else
  return a < b ? a : b;
#endif
}

INFINI_OPS_SIMD_INLINE Vector Abs(Vector v) {
  return BitCast<Vector>(BitCast<BitVector>(v) & 0x7fffffffU);
}

INFINI_OPS_SIMD_INLINE Vector CopySign(Vector magnitude, Vector sign) {
  return BitCast<Vector>(BitCast<BitVector>(Abs(magnitude)) |
                         (BitCast<BitVector>(sign) & 0x80000000U));
}

INFINI_OPS_SIMD_INLINE IntVector IsNan(Vector v) {
  return v != v;  // NOLINT(misc-redundant-expression)
}

// Bit `i` of the result is set where lane `i` of a comparison holds.
INFINI_OPS_SIMD_INLINE uint32_t LaneMask(IntVector condition) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(BitCast<__m512i>(condition));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(BitCast<__m256>(condition));
#else
  return (condition[0] & 1) | (condition[1] & 2) | (condition[2] & 4) | (condition[3] & 8);
#endif
}

INFINI_OPS_SIMD_INLINE bool Any(IntVector condition) { return LaneMask(condition) != 0; }

// Lane `i` of the result is lane `kSource[i]` of `a` followed by `b`.
template <int... kSource, typename V>
INFINI_OPS_SIMD_INLINE V Shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, IntVector{kSource...});  // GCC 11 has only this one.
#endif
}

template <int kDistance, int... kLane>
INFINI_OPS_SIMD_INLINE Vector SwapLanes(Vector v, std::integer_sequence<int, kLane...> /*all*/) {
  return Shuffle<(kLane ^ kDistance)...>(v, v);
}

// Lane `i` of the result is lane `i ^ kDistance` of `v`; `kDistance` is a power of two.
template <int kDistance>
INFINI_OPS_SIMD_INLINE Vector SwapLanes(Vector v) {
  return SwapLanes<kDistance>(v, std::make_integer_sequence<int, kLanes>{});
}

// Combines the lanes in a fixed tree.
template <Vector (*kCombine)(Vector, Vector), int kDistance = kLanes / 2>
INFINI_OPS_SIMD_INLINE float Reduce(Vector v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return Reduce<kCombine, kDistance / 2>(kCombine(v, SwapLanes<kDistance>(v)));
  }
}

INFINI_OPS_SIMD_INLINE Vector Plus(Vector a, Vector b) { return a + b; }
INFINI_OPS_SIMD_INLINE float ReduceSum(Vector v) { return Reduce<Plus>(v); }

// A NaN lane may or may not reach the result: test with `IsNan` where it matters.
INFINI_OPS_SIMD_INLINE float ReduceMax(Vector v) { return Reduce<Max>(v); }

// Calls `body(offset, count)` along `size` elements. `count` is the constant `kLanes` in all but
// the last call, so partial loads and stores in `body` compile to whole ones there.
template <typename Body>
[[gnu::always_inline, gnu::flatten]] inline void ForEachVector(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, static_cast<int>(size - offset));
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
