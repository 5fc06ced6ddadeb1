// The formula of each activation on vectors. Those for single values are in
// `primitives/elementwise/activation.h`.

#pragma once

#include <cmath>

#include "cpu/base/simd.h"
#include "primitives/elementwise/activation.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// The polynomial is a minimax fit of the binary logarithm of the normal distribution's tail, which
// it gives to within 5e-8. It keeps falling past the fitted interval of [0, 6].
INFINI_OPS_SIMD_INLINE Vector NormalDistribution(Vector x) {
  const Vector tail =
      Exp2(Polynomial(Abs(x), -1.19862211e-06F, 1.99410349e-05F, -9.55823918e-05F, -0.000348918137F,
                      0.007327603F, -0.0526675155F, -0.459156057F, -1.15111101F, -0.999999917F));
  return Select(x < 0, tail, 1.0F - tail);
}

// `gate` holds the parameters of the activations that have some.
template <Activation kActivation>
INFINI_OPS_SIMD_INLINE Vector Activate([[maybe_unused]] const Gate& gate, Vector x) {
  if constexpr (kActivation == Activation::kRelu) {
    return Max(Vector{}, x);
  } else if constexpr (kActivation == Activation::kSigmoid) {
    return Sigmoid(x);
  } else if constexpr (kActivation == Activation::kSilu) {
    return TimesSigmoid(x, x);
  } else if constexpr (kActivation == Activation::kGelu) {
    return x * NormalDistribution(x);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    return TimesSigmoid(x, x * Polynomial(x * x, element::kGeluCubic, float{element::kGeluLinear}));
  } else {
    static_assert(kActivation == Activation::kSiluClamp);
    const Vector clamped = Min(Broadcast(gate.limit), x);
    return TimesSigmoid(clamped, gate.alpha * clamped);
  }
}

// For a loop that is compiled for one activation.
template <Activation kActivation>
INFINI_OPS_SIMD_INLINE Vector ApplyGate(const Gate& gate, Vector g, Vector u) {
  if constexpr (kActivation == Activation::kSiluClamp) {
    u = Max(Broadcast(-gate.limit), Min(Broadcast(gate.limit), u)) + gate.beta;
  }
  return Activate<kActivation>(gate, g) * u;
}

INFINI_OPS_SIMD_INLINE Vector ApplyGate(const Gate& gate, Vector g, Vector u) {
  switch (gate.activation) {
    case Activation::kRelu:
      return ApplyGate<Activation::kRelu>(gate, g, u);
    case Activation::kSigmoid:
      return ApplyGate<Activation::kSigmoid>(gate, g, u);
    case Activation::kSilu:
      return ApplyGate<Activation::kSilu>(gate, g, u);
    case Activation::kGelu:
      return ApplyGate<Activation::kGelu>(gate, g, u);
    case Activation::kGeluTanh:
      return ApplyGate<Activation::kGeluTanh>(gate, g, u);
    case Activation::kSiluClamp:
      return ApplyGate<Activation::kSiluClamp>(gate, g, u);
  }
  return Broadcast(NAN);
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
