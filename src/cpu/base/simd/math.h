// Transcendental functions, within a few units in the last place. All of them keep NaN. The
// polynomials are minimax fits on the interval each one serves.

#pragma once

#include "cpu/base/simd/vector.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// Horner's rule; the coefficients start with the highest power.
template <typename... Rest>
INFINI_OPS_SIMD_INLINE Vector Polynomial(Vector x, float highest, Rest... rest) {
  Vector sum = Broadcast(highest);
  ((sum = Fma(sum, x, Broadcast(rest))), ...);
  return sum;
}

namespace simd_detail {

inline constexpr float kLowestExponent = -86.6F;

// `e^(kSign * x)` as a product, for an exponent that is clamped to where the result is normal or
// overflows.
struct ExpFactors {
  Vector twice_exp_r;
  Vector half_scale;
};

template <int kSign>
INFINI_OPS_SIMD_INLINE ExpFactors FactorExp(Vector x) {
  constexpr float kOverflowing = 89.0F;
  constexpr float kLeast = kSign > 0 ? kLowestExponent : -kOverflowing;
  constexpr float kGreatest = kSign > 0 ? kOverflowing : -kLowestExponent;
  // Adding 1.5 * 2^23 rounds to an integer n; the 126 leaves the exponent field of 2^(n - 1) in the
  // low bits. 2^n itself would not fit when n is 128.
  constexpr float kRounder = 0x1.8p23F + 126;
  constexpr float kLn2High = 0x1.62e4p-1F * kSign;
  constexpr float kLn2Low = 1.42860682e-6F * kSign;
  constexpr float kOdd = 2 * kSign;  // The odd powers of `r` take the sign back out.

  const Vector clamped = Min(Broadcast(kGreatest), Max(Broadcast(kLeast), x));
  const Vector shifted = Fma(clamped, Broadcast(kLog2E * kSign), Broadcast(kRounder));
  const Vector n = shifted - kRounder;
  const Vector r = Fma(n, Broadcast(-kLn2Low), Fma(n, Broadcast(-kLn2High), clamped));
  return {Polynomial(r, kOdd * 0.00831250753F, 2 * 0.041890271F, kOdd * 0.166671157F,
                     2 * 0.499992311F, kOdd, 2.0F),
          BitCast<Vector>(BitCast<BitVector>(shifted) << 23)};
}

}  // namespace simd_detail

// Overflows to infinity. Results below 2.5e-38 are exactly 0, which keeps slow denormals out of
// softmax.
INFINI_OPS_SIMD_INLINE Vector Exp(Vector x) {
  const auto [twice_exp_r, half_scale] = simd_detail::FactorExp<1>(x);
  return Select(x < simd_detail::kLowestExponent, Vector{}, twice_exp_r * half_scale);
}

// `2^x`, in half the steps of `Exp` on AVX-512. Tiny results are 0 here too: letting them
// underflow is 15 times slower on a Xeon.
INFINI_OPS_SIMD_INLINE Vector Exp2(Vector x) {
#if defined(__AVX512F__)
  const Vector fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF);
  const Vector mantissa = Polynomial(fraction, 0.00186713103F, 0.00901702829F, 0.0557999146F,
                                     0.24016445F, 0.693151312F, 1.0F);
  const __mmask16 is_normal = _mm512_cmp_ps_mask(x, Broadcast(-125.0F), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(is_normal, mantissa, x);
#else
  return Exp(x * 0.693147181F);
#endif
}

// `factor / (1 + e^-x)`.
INFINI_OPS_SIMD_INLINE Vector TimesSigmoid(Vector factor, Vector x) {
  const auto [twice_exp_r, half_scale] = simd_detail::FactorExp<-1>(x);
  return factor / Fma(twice_exp_r, half_scale, Broadcast(1));
}

INFINI_OPS_SIMD_INLINE Vector Sigmoid(Vector x) { return TimesSigmoid(Broadcast(1), x); }

INFINI_OPS_SIMD_INLINE Vector Tanh(Vector x) {
  const Vector a = Abs(x);
  const Vector square = a * a;
  const Vector series = Polynomial(square, -0.0057170447F, 0.0206505861F, -0.0537434965F,
                                   0.133314908F, -0.333332837F);
  const Vector near_zero = Fma(a * square, series, a);
  const Vector far = 1.0F - 2.0F / (Exp(a + a) + 1.0F);
  return CopySign(Select(a < 0.625F, near_zero, far), x);
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
