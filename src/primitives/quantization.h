#pragma once

// Rows rounded to fp8 or int8 with fp32 scales, which element-wise operators and norms share.

#include <cmath>
#include <cstdint>

#include "core/features.h"
#include "core/float_formats.h"
#include "infini/ops/tensor.h"

namespace infini::ops {

// What shares a scale. A group is `Quantizer::kGroupSize` values of a row.
enum class Granularity : std::int8_t { kTensor, kToken, kGroup };

inline constexpr Features kQuantizedTypes(DataType::kFloat8E4M3, DataType::kInt8);

// The arithmetic, for the host and for GPUs. Kernels take it by value.
struct Quantizer {
  static constexpr int kGroupSize = 128;
  static constexpr float kLargestFloat8 = 448;
  static constexpr float kLargestInt8 = 127;
  static constexpr float kLeastAmax = 1e-10F;
  static constexpr std::uint8_t kFloat8Nan = 0x7f;

  INFINI_OPS_HOST_DEVICE float LoadBound() const { return bound == nullptr ? INFINITY : *bound; }

  // The dynamic scale of values whose largest finite magnitude is `amax`.
  INFINI_OPS_HOST_DEVICE float ScaleFor(float amax, float loaded_bound) const {
    const float scale =
        fmaxf(fminf(amax, loaded_bound), kLeastAmax) / (is_int8 ? kLargestInt8 : kLargestFloat8);
    // Any set bit of the mantissa carries into the exponent.
    return use_ue8m0 ? BitCast<float>((BitCast<std::uint32_t>(scale) + 0x7fffff) & 0x7f800000)
                     : scale;
  }

  Granularity granularity = Granularity::kTensor;
  bool is_int8 = false;
  bool is_dynamic = false;  // Whether the scales are written, not read.
  bool use_ue8m0 = false;
  const float* bound = nullptr;   // On `amax`, in the call's device memory.
  std::int64_t scale_stride = 0;  // From one group of a row to the next.
};

// The byte for a value that has been divided by its scale: rounded to even, and saturated.
template <bool kIsInt8>
INFINI_OPS_HOST_DEVICE std::uint8_t QuantizedByte(float x) {
  if (std::isnan(x)) return kIsInt8 ? 0 : Quantizer::kFloat8Nan;
  if constexpr (kIsInt8) {
    const float clamped = fminf(fmaxf(x, -Quantizer::kLargestInt8 - 1), Quantizer::kLargestInt8);
    return static_cast<std::uint8_t>(static_cast<int>(rintf(clamped)));
  } else {
    constexpr float kLargest = Quantizer::kLargestFloat8;
    return FromFloat<Float8E4M3>(fminf(fmaxf(x, -kLargest), kLargest)).bits;
  }
}

// How a primitive quantizes its `out`.
struct Quantization {
  bool NeedsWholeRow() const {
    return quantizer.is_dynamic && quantizer.granularity == Granularity::kToken;
  }
  bool NeedsWholeTensor() const {
    return quantizer.is_dynamic && quantizer.granularity == Granularity::kTensor;
  }

  // For a kernel that has written the scales, and now applies them.
  Quantization AsStatic() const {
    Quantization applied = *this;
    applied.quantizer.is_dynamic = false;
    return applied;
  }

  Quantizer quantizer;
  Tensor scales;  // With the rows of `out`. A stride of 0 repeats one scale for the whole tensor.
};

}  // namespace infini::ops
