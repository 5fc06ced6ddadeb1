#pragma once

// The formula of each activation on single values, for the host and for GPUs. Those for the CPU's
// vectors are in `cpu/elementwise/activation.h`.

#include <cmath>

#include "primitives/activation.h"

namespace infini::ops::element {

inline constexpr Features kActivations(Activation::kRelu, Activation::kSigmoid, Activation::kSilu,
                                       Activation::kGelu, Activation::kGeluTanh,
                                       Activation::kSiluClamp);

inline constexpr double kInverseSqrt2 = 0.70710678118654752;
inline constexpr double kGeluLinear = 1.5957691216057307;  // 2 * sqrt(2 / pi)
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

// Most activations are made of a sigmoid, which a back end may give in a cheaper form.
struct ExactSigmoid {
  template <typename T>
  INFINI_OPS_HOST_DEVICE static T Of(T x) {
    return 1 / (1 + std::exp(-x));
  }

  // The normal distribution function, which is GELU's curve.
  template <typename T>
  INFINI_OPS_HOST_DEVICE static T Gaussian(T x) {
    return (1 + std::erf(x * static_cast<T>(kInverseSqrt2))) / 2;
  }
};

// Unlike `fmin` and `fmax`, these keep a NaN in `x`.
template <typename T>
INFINI_OPS_HOST_DEVICE T AtMost(T x, T bound) {
  return x > bound ? bound : x;
}

template <typename T>
INFINI_OPS_HOST_DEVICE T AtLeast(T x, T bound) {
  return x < bound ? bound : x;
}

// `gate` holds the parameters of the activations that have some.
template <Activation kActivation, typename Sigmoid = ExactSigmoid, typename T>
INFINI_OPS_HOST_DEVICE T Activate([[maybe_unused]] const Gate& gate, T x) {
  if constexpr (kActivation == Activation::kRelu) {
    return AtLeast<T>(x, 0);
  } else if constexpr (kActivation == Activation::kSigmoid) {
    return Sigmoid::Of(x);
  } else if constexpr (kActivation == Activation::kSilu) {
    return x * Sigmoid::Of(x);
  } else if constexpr (kActivation == Activation::kGelu) {
    return x * Sigmoid::Gaussian(x);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    // `(1 + tanh(y)) / 2` is `sigmoid(2 * y)`, which does not cancel for negative `y`.
    return x * Sigmoid::Of(x * (static_cast<T>(kGeluLinear) + static_cast<T>(kGeluCubic) * x * x));
  } else {
    static_assert(kActivation == Activation::kSiluClamp);
    const T clamped = AtMost<T>(x, gate.limit);
    return clamped * Sigmoid::Of(gate.alpha * clamped);
  }
}

template <Activation kActivation, typename Sigmoid = ExactSigmoid>
INFINI_OPS_HOST_DEVICE float ApplyGate(const Gate& gate, float g, float u) {
  if constexpr (kActivation == Activation::kSiluClamp) {
    u = AtLeast(AtMost(u, gate.limit), -gate.limit) + gate.beta;
  }
  return Activate<kActivation, Sigmoid>(gate, g) * u;
}

}  // namespace infini::ops::element
