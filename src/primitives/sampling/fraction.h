#pragma once

// A probability in fixed point. Some GPUs have no fp64, and a float is too coarse for a share of
// 2^61 units of mass, so everything here is integer arithmetic on the bits of the given number.

#include <cstdint>

#include "core/float_formats.h"

namespace infini::ops::sampling {

// The high half of the 128-bit product.
INFINI_OPS_HOST_DEVICE std::uint64_t MultiplyHigh(std::uint64_t a, std::uint64_t b) {
  constexpr std::uint64_t kWord = 0xffffffff;
  const std::uint64_t cross = (a >> 32) * (b & kWord) + ((a & kWord) * (b & kWord) >> 32);
  return (a >> 32) * (b >> 32) + (cross >> 32) +
         (((a & kWord) * (b >> 32) + (cross & kWord)) >> 32);
}

struct Fraction {
  // Zero for what is not positive, and whole for NaN and for 1 or more.
  INFINI_OPS_HOST_DEVICE static Fraction Of(float x) {
    return OfBits<23, 8>(BitCast<std::uint32_t>(x));
  }
  INFINI_OPS_HOST_DEVICE static Fraction Of(double x) {
    return OfBits<52, 11>(BitCast<std::uint64_t>(x));
  }

  INFINI_OPS_HOST_DEVICE bool IsZero() const { return units == 0; }
  INFINI_OPS_HOST_DEVICE bool IsWhole() const { return units == UINT64_MAX; }

  // This part of `mass` rounded up, within `[1, mass]`.
  INFINI_OPS_HOST_DEVICE std::uint64_t ShareOf(std::uint64_t mass) const {
    return IsWhole() ? mass : MultiplyHigh(units, mass) + 1;
  }

  // Of 2^-64. It lies below the number by a double's rounding error, so that 0.1 of ten equal
  // tokens is one token.
  std::uint64_t units;

 private:
  template <int kMantissaBits, int kExponentBits>
  INFINI_OPS_HOST_DEVICE static Fraction OfBits(std::uint64_t bits) {
    constexpr std::uint64_t kLeadingOne = std::uint64_t{1} << kMantissaBits;
    constexpr std::uint64_t kSign = kLeadingOne << kExponentBits;
    constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
    if ((bits & ~kSign) > kSign - kLeadingOne) return {UINT64_MAX};  // NaN
    if (bits == 0 || bits >= kSign) return {0};
    const int exponent = static_cast<int>(bits >> kMantissaBits) - kBias;
    if (exponent >= 0) return {UINT64_MAX};
    if (exponent < -63) return {1};
    const std::uint64_t mantissa = (bits % kLeadingOne + kLeadingOne) << (63 - kMantissaBits);
    const std::uint64_t exact = mantissa >> (-1 - exponent);
    return {exact - (exact >> 53) - 1};
  }
};

}  // namespace infini::ops::sampling
