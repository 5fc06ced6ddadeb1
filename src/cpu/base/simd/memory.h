// Loads and stores of `float`, `Half` and `BFloat16` as vectors of float. No alignment is needed.
// Narrowing rounds to nearest even and keeps NaN and denormals.

#pragma once

#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"
#include "cpu/base/simd/vector.h"
#include "cpu/base/streaming_stores.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace simd_detail {

using ShortVector [[gnu::vector_size(kLanes * 2)]] = uint16_t;

template <typename T>
struct RawVectorOf {
  using Type = ShortVector;
};
template <>
struct RawVectorOf<float> {
  using Type = Vector;
};

// `kLanes` elements of `T` as they lie in memory.
template <typename T>
using RawVector = typename RawVectorOf<T>::Type;

INFINI_OPS_SIMD_INLINE BitVector ZeroExtend(ShortVector v) {
#if defined(__AVX512F__)
  return BitCast<BitVector>(_mm512_maskz_cvtepu16_epi32(0xffff, BitCast<__m256i>(v)));
#elif defined(__AVX2__)
  return BitCast<BitVector>(_mm256_cvtepu16_epi32(BitCast<__m128i>(v)));
#else
  return __builtin_convertvector(v, BitVector);
#endif
}

// Every lane of `v` must fit 16 bits.
INFINI_OPS_SIMD_INLINE ShortVector Pack(BitVector v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto wide = BitCast<__m256i>(v);
  return BitCast<ShortVector>(
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
  return __builtin_convertvector(v, ShortVector);
#endif
}

INFINI_OPS_SIMD_INLINE Vector Widen(Vector raw, float /*type*/) { return raw; }

INFINI_OPS_SIMD_INLINE Vector Widen(ShortVector raw, BFloat16 /*type*/) {
  return BitCast<Vector>(ZeroExtend(raw) << 16);
}

INFINI_OPS_SIMD_INLINE Vector Widen(ShortVector raw, Half /*type*/) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, BitCast<__m256i>(raw));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(BitCast<__m128i>(raw));
#elif defined(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC)
  return vcvt_f32_f16(BitCast<float16x4_t>(raw));
#else
  const BitVector bits = ZeroExtend(raw);
  const auto magnitude = BitCast<IntVector>(bits & 0x7fffU);
  const IntVector rebias = IntVector{} + (112 << 23);
  const IntVector normal = (magnitude << 13) + rebias + ((magnitude >= 0x7c00) & rebias);
  const Vector denormal = __builtin_convertvector(magnitude, Vector) * 0x1p-24F;
  return CopySign(Select(magnitude < 0x400, denormal, BitCast<Vector>(normal)),
                  BitCast<Vector>(bits << 16));
#endif
}

INFINI_OPS_SIMD_INLINE Vector Narrow(Vector v, float /*type*/) { return v; }

// The high half of each lane is then a bf16, unless the lane is NaN.
INFINI_OPS_SIMD_INLINE BitVector RoundToHighHalf(Vector v) {
  const auto bits = BitCast<BitVector>(v);
  return bits + 0x7fffU + ((bits >> 16) & 1U);
}

INFINI_OPS_SIMD_INLINE BitVector KeepNan(Vector v, BitVector rounded) {
  return IsNan(v) ? BitCast<BitVector>(v) | 0x400000U : rounded;
}

INFINI_OPS_SIMD_INLINE ShortVector Narrow(Vector v, BFloat16 /*type*/) {
#if defined(__AVX512BF16__)
  // The instruction flushes denormals, so vectors that hold one take the long way.
  constexpr int kDenormalClass = 0x20;
  if (__builtin_expect(_mm512_fpclass_ps_mask(v, kDenormalClass) == 0, 1)) {
    return BitCast<ShortVector>(_mm512_cvtneps_pbh(v));
  }
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return BitCast<ShortVector>(vcvt_bf16_f32(v));
#endif
  return Pack(KeepNan(v, RoundToHighHalf(v)) >> 16);
}

INFINI_OPS_SIMD_INLINE ShortVector Narrow(Vector v, Half /*type*/) {
#if defined(__AVX512F__)
  return BitCast<ShortVector>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return BitCast<ShortVector>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC)
  return BitCast<ShortVector>(vcvt_f16_f32(v));
#else
  const Vector magnitude = Min(Broadcast(65536.0F), Abs(v));
  const auto bits = BitCast<BitVector>(magnitude);
  const BitVector normal = (bits - (112U << 23) + 0xfffU + ((bits >> 13) & 1U)) >> 13;
  // One unit in the last place of 0.5 is the smallest half, so this sum does the rounding.
  const BitVector denormal = BitCast<BitVector>(magnitude + 0.5F) - 0x3f000000U;
  const BitVector finite = magnitude < 0x1p-14F ? denormal : normal;
  const BitVector sign = (BitCast<BitVector>(v) >> 16) & 0x8000U;
  return Pack((IsNan(v) ? BitVector{} + 0x7e00U : finite) | sign);
#endif
}

template <typename T>
[[gnu::noinline]] RawVector<T> Gather(const T* source, int64_t stride, int count) {
  RawVector<T> raw{};
  for (int lane = 0; lane < count; ++lane) {
    __builtin_memcpy(reinterpret_cast<char*>(&raw) + lane * sizeof(T), source + lane * stride,
                     sizeof(T));
  }
  return raw;
}

template <typename T>
[[gnu::noinline]] void Scatter(T* target, int64_t stride, RawVector<T> raw, int count) {
  for (int lane = 0; lane < count; ++lane) {
    __builtin_memcpy(static_cast<void*>(target + lane * stride),
                     reinterpret_cast<const char*>(&raw) + lane * sizeof(T), sizeof(T));
  }
}

}  // namespace simd_detail

template <typename T>
INFINI_OPS_SIMD_INLINE Vector Load(const T* source) {
  simd_detail::RawVector<T> raw;
  __builtin_memcpy(&raw, source, sizeof(raw));
  return simd_detail::Widen(raw, T{});
}

template <typename T>
INFINI_OPS_SIMD_INLINE void Store(T* target, Vector v) {
  const auto raw = simd_detail::Narrow(v, T{});
  __builtin_memcpy(static_cast<void*>(target), &raw, sizeof(raw));
}

// `Store` past the caches, to an address that is a multiple of the size stored.
template <typename T>
INFINI_OPS_SIMD_INLINE void Stream(T* target, Vector v) {
  const auto raw = simd_detail::Narrow(v, T{});
  StreamBytes<sizeof(raw)>(target, &raw);
}

// Loads two vectors' worth. Those of bf16 come as the even elements and the odd ones, which takes
// half the instructions.
template <typename T>
INFINI_OPS_SIMD_INLINE void LoadPair(const T* source, Vector* pair) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    BitVector words;
    __builtin_memcpy(&words, source, sizeof(words));
    pair[0] = BitCast<Vector>(words << 16);
    pair[1] = BitCast<Vector>(words & 0xffff0000U);
  } else {
    pair[0] = Load(source);
    pair[1] = Load(source + kLanes);
  }
}

// The reverse for bf16: the words to store.
INFINI_OPS_SIMD_INLINE BitVector NarrowPair(Vector even, Vector odd) {
  BitVector low = simd_detail::RoundToHighHalf(even), high = simd_detail::RoundToHighHalf(odd);
  if (__builtin_expect(Any(IsNan(even + odd)), 0)) {
    low = simd_detail::KeepNan(even, low);
    high = simd_detail::KeepNan(odd, high);
  }
  return low >> 16 | (high & 0xffff0000U);
}

// Into the L2 cache. The element need not exist.
template <typename T>
INFINI_OPS_SIMD_INLINE void Prefetch(const T* row, std::int64_t index) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(row) + index * sizeof(T);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// The values that storing `v` as `T` and loading it again would give.
template <typename T>
INFINI_OPS_SIMD_INLINE Vector RoundTo(Vector v) {
  return simd_detail::Widen(simd_detail::Narrow(v, T{}), T{});
}

// Reads `0 <= count <= kLanes` elements and nothing beyond them. The other lanes are zero.
template <typename T>
INFINI_OPS_SIMD_INLINE Vector LoadPartial(const T* source, int count) {
  if (count == kLanes) return Load(source);
#if defined(__AVX512F__)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(mask, source);
  } else {
    return simd_detail::Widen(
        BitCast<simd_detail::ShortVector>(_mm256_maskz_loadu_epi16(mask, source)), T{});
  }
#else
  return simd_detail::Widen(simd_detail::Gather(source, 1, count), T{});
#endif
}

// Writes the first `0 <= count <= kLanes` lanes and nothing beyond them.
template <typename T>
INFINI_OPS_SIMD_INLINE void StorePartial(T* target, Vector v, int count) {
  if (count == kLanes) return Store(target, v);
  const auto raw = simd_detail::Narrow(v, T{});
#if defined(__AVX512F__)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(target, mask, raw);
  } else {
    _mm256_mask_storeu_epi16(target, mask, BitCast<__m256i>(raw));
  }
#else
  simd_detail::Scatter(target, 1, raw, count);
#endif
}

// `LoadPartial` with elements `stride` apart. A stride of 1 costs only a branch.
template <typename T>
INFINI_OPS_SIMD_INLINE Vector LoadStrided(const T* source, int64_t stride, int count = kLanes) {
  if (__builtin_expect(stride == 1, 1)) return LoadPartial(source, count);
  return simd_detail::Widen(simd_detail::Gather(source, stride, count), T{});
}

template <typename T>
INFINI_OPS_SIMD_INLINE void StoreStrided(T* target, int64_t stride, Vector v, int count = kLanes) {
  if (__builtin_expect(stride == 1, 1)) return StorePartial(target, v, count);
  simd_detail::Scatter(target, stride, simd_detail::Narrow(v, T{}), count);
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
