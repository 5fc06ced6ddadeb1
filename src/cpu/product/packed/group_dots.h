// The integer dot products of one group of weights, held in registers, with quantized rows.

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cpu/product/packed/quantized_runs.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// A quad of a row's codes, or a part of one, in every lane.
INFINI_OPS_SIMD_INLINE BitVector SpreadWord(const void* codes, int index) {
  uint32_t word = 0;
  __builtin_memcpy(&word, static_cast<const char*>(codes) + index * sizeof(word), sizeof(word));
  return BitVector{} + word;
}

// For groups of `kQuads` quads of unsigned values of at most `kLargest`:
//
//   Run                          the form of the rows
//   kParts, Part(values, part)   how the values are cut up for the instruction
//   kVectors, kRows              how many slices of weights and rows it multiplies at once, at most
//   Dot(weights, runs, first, dots)   `weights(vector, quad, part)` times the runs, from quad
//   `first`
#if defined(INFINI_OPS_BYTE_DOTS)

template <int kQuads, int kLargest>
class GroupDots {
 public:
  using Run = QuantizedRun;
  static constexpr int kParts = 1;
  // Eight independent sums hide the instruction's latency.
  static constexpr int kVectors = std::min(kSlices, 2);
  static constexpr int kRows = 8 / kVectors;

  INFINI_OPS_SIMD_INLINE static BitVector Part(BitVector values, int /*part*/) { return values; }

  template <int kCount, typename Weights>
  INFINI_OPS_SIMD_INLINE static void Dot(const Weights& weights, const QuantizedRun* runs,
                                         int first, IntVector (&dots)[kCount][kVectors]) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
    if constexpr (kCount > 1) {
#pragma GCC unroll 2
      for (int i = 0; i < kCount; i += 2) DotPair(weights, runs + i, first, dots + i);
      return;
    }
#endif
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) {
        const BitVector x = SpreadWord(runs[i].codes, first + quad);
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          dots[i][v] =
              DotBytes(weights(v, first + quad, 0), x, quad == 0 ? IntVector{} : dots[i][v]);
        }
      }
    }
  }

#if defined(__ARM_FEATURE_MATMUL_INT8)
 private:
  // `usmmla` multiplies eight columns of two rows of weights by those of two rows of the input.
  template <typename Weights>
  INFINI_OPS_SIMD_INLINE static void DotPair(const Weights& weights, const QuantizedRun* runs,
                                             int first, IntVector (*dots)[kVectors]) {
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      IntVector upper{}, lower{};
#pragma GCC unroll 4
      for (int i = 0; i < kQuads; i += 2) {
        const int quad = first + i, column = quad * kQuadColumns;
        const int8x16_t x =
            vcombine_s8(vld1_s8(runs[0].codes + column), vld1_s8(runs[1].codes + column));
        const BitVector left = weights(v, quad, 0), right = weights(v, quad + 1, 0);
        upper = vusmmlaq_s32(upper, BitCast<uint8x16_t>(Shuffle<0, 4, 1, 5>(left, right)), x);
        lower = vusmmlaq_s32(lower, BitCast<uint8x16_t>(Shuffle<2, 6, 3, 7>(left, right)), x);
      }
      dots[0][v] = Shuffle<0, 2, 4, 6>(upper, lower);
      dots[1][v] = Shuffle<1, 3, 5, 7>(upper, lower);
    }
  }
#endif
};

#elif defined(__AVX2__)

// How many results of `vpmaddubsw`, which sums pairs of products, are sure to fit 16 bits together.
constexpr int StepsInShorts(int largest) {
  return static_cast<int>(
      std::bit_floor<unsigned>(INT16_MAX / (2 * largest * QuantizedRun::kLargest)));
}

// Or GCC puts off the additions, and spills the products.
INFINI_OPS_SIMD_INLINE __m256i InOrder(__m256i sums) {
  asm volatile("" : "+x"(sums));
  return sums;
}

template <int kQuads, int kLargest>
class GroupDots {
  static constexpr int kSteps = std::min(kQuads, StepsInShorts(kLargest));

 public:
  using Run = QuantizedRun;
  static constexpr int kParts = 1;
  // On Zen 3, two vectors by four rows take 0.7 of the time of one by one. Sums in 32 bits beside
  // those in 16 leave registers for only two rows.
  static constexpr int kVectors = 2;
  static constexpr int kRows = kSteps == kQuads ? 4 : 2;

  INFINI_OPS_SIMD_INLINE static BitVector Part(BitVector values, int /*part*/) { return values; }

  template <int kCount, typename Weights>
  INFINI_OPS_SIMD_INLINE static void Dot(const Weights& weights, const Run* runs, int first,
                                         IntVector (&dots)[kCount][kVectors]) {
    __m256i shorts[kCount][kVectors] = {};
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
      const BitVector values[] = {weights(0, first + quad, 0), weights(1, first + quad, 0)};
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        const auto x = BitCast<__m256i>(SpreadWord(runs[i].codes, first + quad));
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          const __m256i pairs = _mm256_maddubs_epi16(BitCast<__m256i>(values[v]), x);
          shorts[i][v] =
              InOrder(quad % kSteps == 0 ? pairs : _mm256_add_epi16(shorts[i][v], pairs));
          if ((quad + 1) % kSteps != 0) continue;
          const auto wide =
              BitCast<IntVector>(_mm256_madd_epi16(shorts[i][v], _mm256_set1_epi16(1)));
          dots[i][v] = quad < kSteps ? wide : dots[i][v] + wide;
        }
      }
    }
  }
};

// A `QuantizedRun` with codes of 16 bits: those of the even columns, and then the odd ones.
struct alignas(16) WideRun {
  WideRun() = default;
  explicit WideRun(const QuantizedRun& run) : scale(run.scale), sum(run.sum) {
    const auto pairs = BitCast<__m256i>(run.codes);
    const __m256i parts[] = {_mm256_srai_epi16(_mm256_slli_epi16(pairs, 8), 8),
                             _mm256_srai_epi16(pairs, 8)};
    __builtin_memcpy(codes, parts, sizeof(codes));
  }

  int16_t codes[2][kRunColumns / 2];
  float scale;
  float sum;
};

// Values that would overflow `vpmaddubsw` are multiplied in 16 bits. On Zen 3 that takes 0.85 of
// the time of multiplying their nibbles.
template <int kQuads, int kLargest>
requires(StepsInShorts(kLargest) == 0) class GroupDots<kQuads, kLargest> {
 public:
  using Run = WideRun;
  static constexpr int kParts = 2;
  static constexpr int kVectors = 2;
  static constexpr int kRows = 4;

  INFINI_OPS_SIMD_INLINE static BitVector Part(BitVector values, int part) {
    return part == 0 ? values & 0x00ff00ffU
                     : BitCast<BitVector>(_mm256_srli_epi16(BitCast<__m256i>(values), 8));
  }

  template <int kCount, typename Weights>
  INFINI_OPS_SIMD_INLINE static void Dot(const Weights& weights, const Run* runs, int first,
                                         IntVector (&dots)[kCount][kVectors]) {
#pragma GCC unroll 16
    for (int step = 0; step < kQuads * kParts; ++step) {
      const int quad = first + step / kParts, part = step % kParts;
      const BitVector values[] = {weights(0, quad, part), weights(1, quad, part)};
#pragma GCC unroll 6
      for (int i = 0; i < kCount; ++i) {
        const auto x = BitCast<__m256i>(SpreadWord(runs[i].codes[part], quad));
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          const __m256i pairs = _mm256_madd_epi16(BitCast<__m256i>(values[v]), x);
          const __m256i sums =
              step == 0 ? pairs : _mm256_add_epi32(BitCast<__m256i>(dots[i][v]), pairs);
          dots[i][v] = BitCast<IntVector>(InOrder(sums));
        }
      }
    }
  }
};

#endif

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
