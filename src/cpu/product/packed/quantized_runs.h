// The input of a product as int8, with a scale for each run.

#pragma once

#include <cstdint>

#include "cpu/base/simd/transpose.h"
#include "cpu/product/packed/resident.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// A value is `scale * code`. The scale is NaN if the run has an infinity or a NaN.
struct alignas(16) QuantizedRun {
  static constexpr int kLargest = 127;

  int8_t codes[kRunColumns];
  float scale;
  // Of the codes, for the weights' offsets.
  float sum;
  float half_sums[2];
};

INFINI_OPS_SIMD_INLINE IntVector Greater(IntVector a, IntVector b) { return a > b ? a : b; }
INFINI_OPS_SIMD_INLINE BitVector WrappingSum(BitVector a, BitVector b) { return a + b; }

// Each run's largest magnitude. Compared as integers, NaN is the largest of all.
INFINI_OPS_SIMD_INLINE Vector LargestOfEach(const FloatRuns& values) {
  IntVector largest[kLanes];
#pragma GCC unroll 16
  for (int run = 0; run < kLanes; ++run) {
#pragma GCC unroll 8
    for (int i = 0; i < kRunColumns; i += kLanes) {
      const auto magnitudes = BitCast<IntVector>(Abs(Load(values[run] + i)));
      largest[run] = i == 0 ? magnitudes : Greater(largest[run], magnitudes);
    }
  }
  return BitCast<Vector>(ReduceEach<Greater>(largest));
}

// Rounds `values * factor` to `codes`. The lanes of the result add up to the sum of the first half,
// plus 2^16 times that of the second.
INFINI_OPS_SIMD_INLINE BitVector RoundRun(const float* values, float factor, int8_t* codes) {
  constexpr float kRounder = 0x1.8p23F;  // Its last place is worth 1.
  const auto round = [&](int i) {
    return BitCast<BitVector>(Fma(Load(values + i), Broadcast(factor), Broadcast(kRounder))) -
           BitCast<uint32_t>(kRounder);
  };
  BitVector halves[2] = {};
#pragma GCC unroll 4
  for (int i = 0; i < kRunColumns; i += 2 * kLanes) {
    const BitVector first = round(i), second = round(i + kLanes);
    StoreBytes(codes + i, BitCast<IntVector>(first), BitCast<IntVector>(second));
    halves[2 * i / kRunColumns] += first;
    halves[2 * (i + kLanes) / kRunColumns] += second;
  }
  return halves[0] + (halves[1] << 16);
}

// Writes the first `count` to `runs[i * step]`, and may change `values`.
inline void QuantizeRuns(FloatRuns& values, int count, QuantizedRun* runs, int64_t step) {
  const Vector largest = LargestOfEach(values);
  // A denormal scale is rounded up, or the largest code might not fit. Its inverse may overflow, so
  // such a run is divided by it.
  const IntVector is_tiny = (largest > 0) & (largest < 0x1p-118F);
  const auto scales =
      BitCast<Vector>(BitCast<IntVector>(largest / float{QuantizedRun::kLargest}) - is_tiny);
  for (uint32_t tiny = LaneMask(is_tiny); tiny != 0; tiny &= tiny - 1) {
    const int run = __builtin_ctz(tiny);
    for (float& value : values[run]) value /= scales[run];
  }
  float factors[kLanes];
  Store(factors, Select(largest < 0x1p-118F, Broadcast(1), 1 / scales));

  BitVector sums[kLanes];
  for (int run = 0; run < count; ++run)
    sums[run] = RoundRun(values[run], factors[run], runs[run * step].codes);
  for (int run = count; run < kLanes; ++run) sums[run] = BitVector{};
  const BitVector both = ReduceEach<WrappingSum>(sums);
  const Vector first = ToFloats(BitCast<IntVector>(both << 16) >> 16);
  const Vector second = ToFloats(BitCast<IntVector>(both + 0x8000U) >> 16);

  float fields[4][kLanes];
  Store(fields[0], Select(largest < kInfinity, scales, Broadcast(__builtin_nanf(""))));
  Store(fields[1], first + second);
  Store(fields[2], first);
  Store(fields[3], second);
  for (int run = 0; run < count; ++run, runs += step) {
    runs->scale = fields[0][run];
    runs->sum = fields[1][run];
    runs->half_sums[0] = fields[2][run];
    runs->half_sums[1] = fields[3][run];
  }
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
