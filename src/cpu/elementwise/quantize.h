// Quantizes one row, for every kernel with a quantized output.

#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/base/simd.h"
#include "primitives/quantization.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

template <typename T>
float LargestFinite(const T* values, int64_t stride, int64_t size) {
  Vector largest{};
  ForEachVector(size, [&](int64_t i, int count) {
    const Vector magnitude = Abs(LoadStrided(values + i * stride, stride, count));
    largest = Max(largest, Select(magnitude < kInfinity, magnitude, Vector{}));
  });
  return ReduceMax(largest);
}

// `QuantizedByte` of each lane, in its low byte.
template <bool kIsInt8>
INFINI_OPS_SIMD_INLINE BitVector QuantizedBytes(Vector x) {
  if constexpr (kIsInt8) {
    const Vector highest = Broadcast(Quantizer::kLargestInt8);
    // The last place of this sum is worth 1, so the addition rounds.
    const Vector rounded = Min(Max(x, -1.0F - highest), highest) + 0x1.8p23F;
    return IsNan(x) ? BitVector{} : BitCast<BitVector>(rounded);
  } else {
    using Format = detail::NarrowFormat<4, 3>;
    constexpr int kDropped = Format::kDroppedBits;
    const Vector magnitude = Min(Abs(x), Broadcast(Quantizer::kLargestFloat8));
    const auto bits = BitCast<BitVector>(magnitude);
    const BitVector half_or_less = (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1U);
    const BitVector normal = (bits - Format::kRebias + half_or_less) >> kDropped;
    const auto subnormal = BitCast<BitVector>(magnitude + BitCast<float>(+Format::kSubnormalUnit));
    const BitVector code =
        magnitude < BitCast<float>(+Format::kSmallestNormal) ? subnormal : normal;
    const BitVector sign = (BitCast<BitVector>(x) >> 24) & 0x80U;
    return IsNan(x) ? BitVector{} + uint32_t{Quantizer::kFloat8Nan} : code | sign;
  }
}

// Stores the low byte of each of the first `count` lanes.
INFINI_OPS_SIMD_INLINE void StoreBytes(uint8_t* out, int64_t stride, BitVector lanes, int count) {
  using ByteVector [[gnu::vector_size(kLanes)]] = uint8_t;
  const auto bytes = __builtin_convertvector(lanes, ByteVector);
  if (stride == 1 && count == kLanes) {
    __builtin_memcpy(out, &bytes, sizeof(bytes));
    return;
  }
  for (int lane = 0; lane < count; ++lane) out[lane * stride] = bytes[lane];
}

template <bool kIsInt8, typename T>
void QuantizeRun(const T* values, int64_t stride, int64_t size, float scale, uint8_t* out,
                 int64_t out_stride) {
  const float inverse = 1 / scale;
  ForEachVector(size, [&](int64_t i, int count) {
    const Vector x = LoadStrided(values + i * stride, stride, count) * inverse;
    StoreBytes(out + i * out_stride, out_stride, QuantizedBytes<kIsInt8>(x), count);
  });
}

// `scales` are the row's own. A dynamic one is never for the whole tensor.
template <typename T>
void QuantizeRow(const Quantizer& quantizer, const T* values, int64_t stride, int64_t width,
                 uint8_t* out, int64_t out_stride, float* scales) {
  const int64_t step = quantizer.granularity == Granularity::kGroup ? Quantizer::kGroupSize : width;
  const auto quantize = quantizer.is_int8 ? QuantizeRun<true, T> : QuantizeRun<false, T>;
  for (int64_t first = 0, group = 0; first < width; first += step, ++group) {
    const T* const run = values + first * stride;
    const int64_t size = std::min(step, width - first);
    float& scale = scales[group * quantizer.scale_stride];
    if (quantizer.is_dynamic) {
      scale = quantizer.ScaleFor(LargestFinite(run, stride, size), quantizer.LoadBound());
    }
    quantize(run, stride, size, scale, out + first * out_stride, out_stride);
  }
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
