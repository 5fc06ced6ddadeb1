// Loads of fp8 as vectors of float.

#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/base/simd/memory.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace simd_detail {

INFINI_OPS_SIMD_INLINE ShortVector LoadSignExtended(const int8_t* bytes) {
#if defined(__AVX512F__)
  const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  return BitCast<ShortVector>(_mm256_cvtepi8_epi16(narrow));
#elif defined(__AVX2__)
  return BitCast<ShortVector>(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)));
#else
  using ByteVector [[gnu::vector_size(kLanes)]] = int8_t;
  ByteVector narrow;
  __builtin_memcpy(&narrow, bytes, sizeof(narrow));
  return __builtin_convertvector(narrow, ShortVector);
#endif
}

}  // namespace simd_detail

// `LoadStrided` of `Float8E4M3` or `Float8E5M2`.
template <typename T>
INFINI_OPS_SIMD_INLINE Vector LoadFloat8(const T* source, int64_t stride, int count = kLanes) {
  const auto* const bytes = reinterpret_cast<const int8_t*>(source);
  simd_detail::ShortVector codes{};
  if (stride == 1 && count == kLanes) {
    codes = simd_detail::LoadSignExtended(bytes);
  } else {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): the sign is meant to spread.
    for (int lane = 0; lane < count; ++lane) codes[lane] = bytes[lane * stride];
  }
  // Both formats are a half with the fields moved, but for e4m3's bias and its one NaN, whose
  // magnitude alone carries into the top bit of the exponent.
  if constexpr (std::is_same_v<T, Float8E5M2>) {
    return simd_detail::Widen(codes << 8, Half{});
  } else {
    const simd_detail::ShortVector moved = (codes << 7) & 0xbf80;
    return simd_detail::Widen(moved | ((moved + 0x80) & 0x4000), Half{}) * 256.0F;
  }
}

// Overloads, so that a template over the floats takes e4m3 too.
INFINI_OPS_SIMD_INLINE Vector LoadPartial(const Float8E4M3* source, int count) {
  return LoadFloat8(source, 1, count);
}

INFINI_OPS_SIMD_INLINE void LoadPair(const Float8E4M3* source, Vector* pair) {
  pair[0] = LoadFloat8(source, 1);
  pair[1] = LoadFloat8(source + kLanes, 1);
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
