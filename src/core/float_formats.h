#pragma once

// The narrow float formats, as plain bits that the CPU and every GPU compiler understand.
// Arithmetic happens in `float`; narrowing rounds to nearest even and keeps NaN.

#include <cstdint>
#include <cstring>

#include "infini/ops/data_type.h"

#if defined(__CUDACC__) || defined(__HIPCC__) || defined(__MUSACC__) || defined(__MACACC__)
#define INFINI_OPS_HOST_DEVICE __host__ __device__ __attribute__((always_inline)) inline
#else
#define INFINI_OPS_HOST_DEVICE __attribute__((always_inline)) inline
#endif

#if defined(__CUDA_ARCH__) && defined(INFINI_OPS_NVIDIA)
#define INFINI_OPS_PTX 1
#endif

namespace infini::ops {

inline constexpr float kLog2E = 1.44269504F;

struct Half {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Float8E4M3 {
  std::uint8_t bits;
};
struct Float8E5M2 {
  std::uint8_t bits;
};

template <typename To, typename From>
INFINI_OPS_HOST_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

namespace detail {

// Conversions of the magnitude of a finite number with these field widths.
template <int kExponentBits, int kMantissaBits>
struct NarrowFormat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr std::uint32_t kRebias = std::uint32_t{127 - kBias} << 23;
  static constexpr std::uint32_t kSmallestNormal = kRebias + (1U << 23);
  // A float whose last place is worth one subnormal step: adding it makes the hardware round.
  static constexpr std::uint32_t kSubnormalUnit = kSmallestNormal + (kDroppedBits << 23);

  INFINI_OPS_HOST_DEVICE static float Widen(std::uint32_t magnitude) {
    if (magnitude >> kMantissaBits != 0) {
      return BitCast<float>((magnitude << kDroppedBits) + kRebias);
    }
    return BitCast<float>(kSubnormalUnit + magnitude) - BitCast<float>(+kSubnormalUnit);
  }

  // The result exceeds the format's largest code on overflow.
  INFINI_OPS_HOST_DEVICE static std::uint32_t Narrow(std::uint32_t magnitude) {
    if (magnitude < kSmallestNormal) {
      const float rounded = BitCast<float>(magnitude) + BitCast<float>(+kSubnormalUnit);
      return BitCast<std::uint32_t>(rounded) - kSubnormalUnit;
    }
    const std::uint32_t odd = (magnitude >> kDroppedBits) & 1;
    return (magnitude - kRebias + (1U << (kDroppedBits - 1)) - 1 + odd) >> kDroppedBits;
  }
};

inline constexpr std::uint32_t kFloatSign = 0x80000000;
inline constexpr std::uint32_t kFloatInfinity = 0x7f800000;

INFINI_OPS_HOST_DEVICE float WithSign(std::uint32_t sign_bit, float magnitude) {
  return BitCast<float>(sign_bit << 31 | BitCast<std::uint32_t>(magnitude));
}

}  // namespace detail

INFINI_OPS_HOST_DEVICE float ToFloat(float x) { return x; }
INFINI_OPS_HOST_DEVICE float ToFloat(double x) { return static_cast<float>(x); }

INFINI_OPS_HOST_DEVICE float ToFloat(BFloat16 x) {
  return BitCast<float>(std::uint32_t{x.bits} << 16);
}

INFINI_OPS_HOST_DEVICE float ToFloat(Half x) {
#ifdef INFINI_OPS_PTX
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const std::uint32_t magnitude = x.bits & 0x7fffU;
  return detail::WithSign(
      x.bits >> 15, magnitude >= 0x7c00 ? BitCast<float>(detail::kFloatInfinity | magnitude << 13)
                                        : detail::NarrowFormat<5, 10>::Widen(magnitude));
#endif
}

INFINI_OPS_HOST_DEVICE float ToFloat(Float8E5M2 x) {
  return ToFloat(Half{static_cast<std::uint16_t>(x.bits << 8)});
}

INFINI_OPS_HOST_DEVICE float ToFloat(Float8E4M3 x) {
  const std::uint32_t magnitude = x.bits & 0x7fU;
  return detail::WithSign(x.bits >> 7, magnitude == 0x7f
                                           ? BitCast<float>(0x7fc00000)
                                           : detail::NarrowFormat<4, 3>::Widen(magnitude));
}

// As PyTorch's `.to`: overflow gives infinity, or NaN in e4m3, which has none. Clamp first to
// saturate.
template <typename T>
INFINI_OPS_HOST_DEVICE T FromFloat(float x) {
  return static_cast<T>(x);
}

template <>
INFINI_OPS_HOST_DEVICE BFloat16 FromFloat<BFloat16>(float x) {
#ifdef INFINI_OPS_PTX
  BFloat16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
#else
  const auto bits = BitCast<std::uint32_t>(x);
  if ((bits & ~detail::kFloatSign) > detail::kFloatInfinity) return {0x7fc0};
  return {static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16)};
#endif
}

template <>
INFINI_OPS_HOST_DEVICE Half FromFloat<Half>(float x) {
#ifdef INFINI_OPS_PTX
  Half narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
#else
  const auto bits = BitCast<std::uint32_t>(x);
  const std::uint32_t magnitude = bits & ~detail::kFloatSign;
  std::uint32_t code = detail::NarrowFormat<5, 10>::Narrow(magnitude);
  if (code > 0x7c00) code = magnitude > detail::kFloatInfinity ? 0x7e00 : 0x7c00;
  return {static_cast<std::uint16_t>(bits >> 31 << 15 | code)};
#endif
}

template <>
INFINI_OPS_HOST_DEVICE Float8E5M2 FromFloat<Float8E5M2>(float x) {
  const auto bits = BitCast<std::uint32_t>(x);
  const std::uint32_t magnitude = bits & ~detail::kFloatSign;
  std::uint32_t code = detail::NarrowFormat<5, 2>::Narrow(magnitude);
  if (code > 0x7c) code = magnitude > detail::kFloatInfinity ? 0x7f : 0x7c;
  return {static_cast<std::uint8_t>(bits >> 31 << 7 | code)};
}

template <>
INFINI_OPS_HOST_DEVICE Float8E4M3 FromFloat<Float8E4M3>(float x) {
  const auto bits = BitCast<std::uint32_t>(x);
  const std::uint32_t code = detail::NarrowFormat<4, 3>::Narrow(bits & ~detail::kFloatSign);
  return {static_cast<std::uint8_t>(bits >> 31 << 7 | (code > 0x7f ? 0x7f : code))};
}

// Element `index` of an fp16, bf16, fp32 or fp64 array whose dtype is known only at run time.
INFINI_OPS_HOST_DEVICE float LoadFloat(const void* data, DataType dtype, std::int64_t index) {
  if (dtype == DataType::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == DataType::kBFloat16) return ToFloat(static_cast<const BFloat16*>(data)[index]);
  if (dtype == DataType::kFloat16) return ToFloat(static_cast<const Half*>(data)[index]);
  return ToFloat(static_cast<const double*>(data)[index]);
}

// Element `index` of an int32, uint32 or int64 array whose dtype is known only at run time.
INFINI_OPS_HOST_DEVICE std::int64_t LoadIndex(const void* data, DataType dtype,
                                              std::int64_t index) {
  if (dtype == DataType::kInt32) return static_cast<const std::int32_t*>(data)[index];
  if (dtype == DataType::kUInt32) return static_cast<const std::uint32_t*>(data)[index];
  return static_cast<const std::int64_t*>(data)[index];
}

// For a kernel that was handed a dtype which it has no code for.
[[noreturn]] void FailOnUnhandled(DataType dtype);

// Calls `body` with a zero of the C++ type of `dtype`: fp16 or bf16.
template <typename Body>
decltype(auto) DispatchHalfFloat(DataType dtype, Body&& body) {
  if (dtype == DataType::kFloat16) return body(Half{});
  if (dtype != DataType::kBFloat16) FailOnUnhandled(dtype);
  return body(BFloat16{});
}

// The same, or fp32.
template <typename Body>
decltype(auto) DispatchFloat(DataType dtype, Body&& body) {
  if (dtype == DataType::kFloat32) return body(0.0F);
  return DispatchHalfFloat(dtype, body);
}

}  // namespace infini::ops
