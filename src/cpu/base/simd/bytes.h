// Bytes in vectors: one for each lane in memory, or four in each lane.

#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/base/simd/vector.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_MATMUL_INT8)
#define INFINI_OPS_BYTE_DOTS 1
#endif

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

template <typename V>
INFINI_OPS_SIMD_INLINE Vector ToFloats(V integers) {
  return __builtin_convertvector(BitCast<IntVector>(integers), Vector);
}

// `kLanes` signed or unsigned bytes, each widened to a lane.
template <typename Byte>
INFINI_OPS_SIMD_INLINE BitVector LoadBytes(const Byte* source) {
  static_assert(sizeof(Byte) == 1);
#if defined(__AVX512F__)
  const __m128i bytes = _mm_loadu_epi8(source);
  return BitCast<BitVector>(std::is_signed_v<Byte> ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                                                   : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(source));
  return BitCast<BitVector>(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes)
                                                   : _mm256_cvtepu8_epi32(bytes));
#else
  return BitCast<BitVector>(IntVector{source[0], source[1], source[2], source[3]});
#endif
}

// The reverse, for two vectors whose lanes all fit an int8.
INFINI_OPS_SIMD_INLINE void StoreBytes(int8_t* target, IntVector first, IntVector second) {
#if defined(__AVX512F__)
  _mm_storeu_epi8(target, _mm512_maskz_cvtepi32_epi8(0xffff, BitCast<__m512i>(first)));
  _mm_storeu_epi8(target + kLanes, _mm512_maskz_cvtepi32_epi8(0xffff, BitCast<__m512i>(second)));
#elif defined(__AVX2__)
  const __m256i shorts = _mm256_packs_epi32(BitCast<__m256i>(first), BitCast<__m256i>(second));
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm_shuffle_epi32(bytes, 0b11'01'10'00));
#elif defined(__aarch64__)
  vst1_s8(target, vmovn_s16(vmovn_high_s32(vmovn_s32(first), second)));
#else
  for (int lane = 0; lane < kLanes; ++lane) {
    target[lane] = static_cast<int8_t>(first[lane]);
    target[kLanes + lane] = static_cast<int8_t>(second[lane]);
  }
#endif
}

// The same 16 bytes all along a vector, the lowest of `low` first.
INFINI_OPS_SIMD_INLINE BitVector RepeatBytes(uint64_t low, uint64_t high) {
  using LongVector [[gnu::vector_size(kLanes * 4)]] = uint64_t;
  LongVector halves{};
#pragma GCC unroll 8
  for (int i = 0; i < kLanes / 2; ++i) halves[i] = i % 2 == 0 ? low : high;
  return BitCast<BitVector>(halves);
}

// Each byte of `indices`, which is below 16, picks one of the 16 bytes of `table` around it. An
// index of 128 gives 0.
INFINI_OPS_SIMD_INLINE BitVector PickBytes(BitVector table, BitVector indices) {
#if defined(__AVX512F__)
  return BitCast<BitVector>(
      _mm512_shuffle_epi8(BitCast<__m512i>(table), BitCast<__m512i>(indices)));
#elif defined(__AVX2__)
  return BitCast<BitVector>(
      _mm256_shuffle_epi8(BitCast<__m256i>(table), BitCast<__m256i>(indices)));
#elif defined(__aarch64__)
  return BitCast<BitVector>(vqtbl1q_u8(BitCast<uint8x16_t>(table), BitCast<uint8x16_t>(indices)));
#else
  using Bytes [[gnu::vector_size(16)]] = uint8_t;
  const auto from = BitCast<Bytes>(table), at = BitCast<Bytes>(indices);
  Bytes picked{};
  for (int i = 0; i < 16; ++i) picked[i] = at[i] < 16 ? from[at[i]] : 0;
  return BitCast<BitVector>(picked);
#endif
}

// Byte `index` of each lane, unsigned. `index` should be a constant.
INFINI_OPS_SIMD_INLINE BitVector ByteOf(BitVector words, int index) {
#if defined(__AVX2__)
  if (index == 1 || index == 2) {
    const uint64_t step = index * 0x1'0000'0001;
    return PickBytes(words,
                     RepeatBytes(0x8080'8004'8080'8000 + step, 0x8080'800c'8080'8008 + step));
  }
#endif
  return index == 3 ? words >> 24 : words >> 8 * index & 255U;
}

#if defined(INFINI_OPS_BYTE_DOTS)

// Lane by lane, `sums` plus the products of four unsigned and four signed bytes. It may wrap.
INFINI_OPS_SIMD_INLINE IntVector DotBytes(BitVector naturals, BitVector integers, IntVector sums) {
#if defined(__AVX512VNNI__)
  return BitCast<IntVector>(_mm512_dpbusd_epi32(BitCast<__m512i>(sums), BitCast<__m512i>(naturals),
                                                BitCast<__m512i>(integers)));
#elif defined(__AVXVNNI__)
  return BitCast<IntVector>(_mm256_dpbusd_avx_epi32(
      BitCast<__m256i>(sums), BitCast<__m256i>(naturals), BitCast<__m256i>(integers)));
#else
  return vusdotq_s32(sums, BitCast<uint8x16_t>(naturals), BitCast<int8x16_t>(integers));
#endif
}

#endif

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
