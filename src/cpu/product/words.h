// Every multiply-add instruction works on 32-bit words that hold one, two or four elements adjacent
// in depth. A word format says how to load and multiply them, so the methods serve all dtypes.
//
//   Along(p, stride, count)   `count` elements of one line as consecutive words, zero-padded
//   Across(p, next, count)    one word of each of `count` adjacent lines; `next` is one deeper
//   Dot(x, y, sums)           lane by lane, `sums` plus the products of the words' elements
//   Add(a, b)                 adds two vectors of sums
//
// Integer formats keep the bits of int32 sums in `float`s.

#pragma once

#include <cstdint>

#include "cpu/base/simd.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

INFINI_OPS_SIMD_INLINE BitVector LoadWords(const uint32_t* source) {
  BitVector words;
  __builtin_memcpy(&words, source, sizeof(words));
  return words;
}

INFINI_OPS_SIMD_INLINE void StoreWords(uint32_t* target, BitVector words) {
  __builtin_memcpy(target, &words, sizeof(words));
}

template <typename Raw, typename T>
[[gnu::noinline]] Raw GatherRaw(const T* source, int64_t stride, int count) {
  T elements[sizeof(Raw) / sizeof(T)] = {};
  for (int i = 0; i < count; ++i) elements[i] = source[i * stride];
  Raw raw;
  __builtin_memcpy(&raw, elements, sizeof(raw));
  return raw;
}

// `count` elements, unconverted, followed by zeros.
template <typename Raw, typename T>
INFINI_OPS_SIMD_INLINE Raw LoadRaw(const T* source, int64_t stride, int count) {
  if (stride != 1 || count * sizeof(T) != sizeof(Raw)) return GatherRaw<Raw>(source, stride, count);
  Raw raw;
  __builtin_memcpy(&raw, source, sizeof(raw));
  return raw;
}

// One element, widened to fp32.
template <typename T>
struct FloatWords {
  using Element = T;
  static constexpr int kPerWord = 1;

  INFINI_OPS_SIMD_INLINE static BitVector Along(const T* source, int64_t stride, int count) {
    return BitCast<BitVector>(LoadStrided(source, stride, count));
  }
  INFINI_OPS_SIMD_INLINE static BitVector Across(const T* source, const T* /*next*/, int count) {
    return Along(source, 1, count);
  }
  INFINI_OPS_SIMD_INLINE static Vector Dot(BitVector x, BitVector y, Vector sums) {
    return Fma(BitCast<Vector>(x), BitCast<Vector>(y), sums);
  }
  INFINI_OPS_SIMD_INLINE static Vector Add(Vector a, Vector b) { return a + b; }
};

// Two bf16. The instructions for them treat denormals as zero.
struct BFloat16Pairs {
  using Element = BFloat16;
  static constexpr int kPerWord = 2;

  INFINI_OPS_SIMD_INLINE static BitVector Along(const BFloat16* source, int64_t stride, int count) {
    return LoadRaw<BitVector>(source, stride, count);
  }
  // `next` is null past the end of the depth.
  INFINI_OPS_SIMD_INLINE static BitVector Across(const BFloat16* source, const BFloat16* next,
                                                 int count) {
    const BitVector low = BitCast<BitVector>(LoadPartial(source, count)) >> 16;
    return next == nullptr ? low : low | BitCast<BitVector>(LoadPartial(next, count));
  }
  INFINI_OPS_SIMD_INLINE static Vector Dot(BitVector x, BitVector y, Vector sums) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, BitCast<__m512bh>(x), BitCast<__m512bh>(y));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    return vbfdotq_f32(sums, BitCast<bfloat16x8_t>(x), BitCast<bfloat16x8_t>(y));
#else
    sums = Fma(BitCast<Vector>(x << 16), BitCast<Vector>(y << 16), sums);
    return Fma(BitCast<Vector>(x & 0xffff0000U), BitCast<Vector>(y & 0xffff0000U), sums);
#endif
  }
  INFINI_OPS_SIMD_INLINE static Vector Add(Vector a, Vector b) { return a + b; }
};

struct Int32Sums {
  INFINI_OPS_SIMD_INLINE static Vector Add(Vector a, Vector b) {
    return BitCast<Vector>(BitCast<BitVector>(a) + BitCast<BitVector>(b));
  }
};

// Four int8, for the levels that multiply bytes.
struct Int8Quads : Int32Sums {
  using Element = int8_t;
  static constexpr int kPerWord = 4;

  INFINI_OPS_SIMD_INLINE static BitVector Along(const int8_t* source, int64_t stride, int count) {
    return LoadRaw<BitVector>(source, stride, count);
  }
};

// Two int8, widened to int16, for the other levels.
struct Int8Pairs : Int32Sums {
  using Element = int8_t;
  static constexpr int kPerWord = 2;

  INFINI_OPS_SIMD_INLINE static BitVector Along(const int8_t* source, int64_t stride, int count) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return BitCast<BitVector>(_mm256_cvtepi8_epi16(LoadRaw<__m128i>(source, stride, count)));
#else
    using Bytes [[gnu::vector_size(kLanes * 2)]] = int8_t;
    using Shorts [[gnu::vector_size(kLanes * 4)]] = int16_t;
    return BitCast<BitVector>(
        __builtin_convertvector(LoadRaw<Bytes>(source, stride, count), Shorts));
#endif
  }
  INFINI_OPS_SIMD_INLINE static Vector Dot(BitVector x, BitVector y, Vector sums) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return Add(sums, BitCast<Vector>(_mm256_madd_epi16(BitCast<__m256i>(x), BitCast<__m256i>(y))));
#else
    const auto high = [](BitVector words) { return BitCast<IntVector>(words) >> 16; };
    return Add(sums, BitCast<Vector>(high(x) * high(y) + high(x << 16) * high(y << 16)));
#endif
  }
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
