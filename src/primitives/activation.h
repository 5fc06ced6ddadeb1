#pragma once

// Activations and gates, which element-wise operators, norms and products share.

#include <cmath>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "core/features.h"
#include "core/float_formats.h"
#include "infini/ops/value.h"

namespace infini::ops {

enum class Activation : std::int8_t { kRelu, kSigmoid, kSilu, kGelu, kGeluTanh, kSiluClamp };

template <>
inline constexpr FeatureKind kFeatureKind<Activation> = FeatureKind::kActivation;

// `activation(g) * u`, for a gate value `g` and an up value `u`.
struct Gate {
  Activation activation = Activation::kSilu;
  // In a row that holds both, `g` and `u` alternate. Otherwise `g` is its first half.
  bool is_interleaved = false;
  // `kSiluClamp` gives `c * sigmoid(alpha * c) * (clamp(u, -limit, limit) + beta)`, where
  // `c = min(g, limit)`.
  float limit = 0;
  float alpha = 1;
  float beta = 0;
};

// The activations that `GateNamed` gives.
inline constexpr Features kGateActivations(Activation::kSilu, Activation::kGelu,
                                           Activation::kGeluTanh, Activation::kSiluClamp);

// Checks an operator's `activation` and `activation_params`.
Gate GateNamed(std::string_view activation, Span<Scalar> parameters);

// Checks an operator's `approximate`.
Activation GeluNamed(std::string_view approximate);

// For a kernel that was handed an activation which it has no code for.
[[noreturn]] void FailOnUnhandled(Activation activation);

template <Activation kActivation>
using ActivationConstant = std::integral_constant<Activation, kActivation>;

// Calls `body` with the `ActivationConstant` of `activation`.
template <typename Body>
void DispatchActivation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kRelu:
      return body(ActivationConstant<Activation::kRelu>{});
    case Activation::kSigmoid:
      return body(ActivationConstant<Activation::kSigmoid>{});
    case Activation::kSilu:
      return body(ActivationConstant<Activation::kSilu>{});
    case Activation::kGelu:
      return body(ActivationConstant<Activation::kGelu>{});
    case Activation::kGeluTanh:
      return body(ActivationConstant<Activation::kGeluTanh>{});
    case Activation::kSiluClamp:
      return body(ActivationConstant<Activation::kSiluClamp>{});
  }
  FailOnUnhandled(activation);
}

}  // namespace infini::ops
