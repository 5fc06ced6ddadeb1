#pragma once

// The functions of `MapElements` on single values, for the host and for GPUs. Each `Dispatch...`
// calls `map(T{}, function)`, where `T` is how the elements are stored.

#include <type_traits>

#include "primitives/elementwise/activation.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops::element {

// `T` is `float`, `double` or an integer of at least 32 bits, so nothing is promoted to `int`.
template <typename T>
struct Add {
  static constexpr int kInputs = 2;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T y) const { return x + alpha * y; }
  T alpha;
};

template <typename T>
struct Mul {
  static constexpr int kInputs = 2;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T y) const { return x * y; }
};

template <typename T, Activation kActivation, typename Sigmoid = ExactSigmoid>
struct Activated {
  static constexpr int kInputs = 1;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T /*unused*/) const {
    return Activate<kActivation, Sigmoid>(gate, x);
  }
  Gate gate;
};

template <Activation kActivation, typename Sigmoid>
struct Gated {
  static constexpr int kInputs = 2;
  INFINI_OPS_HOST_DEVICE float operator()(float g, float u) const {
    return ApplyGate<kActivation, Sigmoid>(gate, g, u);
  }
  Gate gate;
};

inline constexpr Features kFloatMaps(kFloats, kAddAndMul, MapElements::Function::kActivate,
                                     MapElements::Function::kGate, kActivations);
inline constexpr Features kDoubleMaps(DataType::kFloat64, kAddAndMul,
                                      MapElements::Function::kActivate, kActivations);

// For `kFloatMaps` and `kDoubleMaps`.
template <typename T, typename Sigmoid = ExactSigmoid, typename Map>
void DispatchOnFloats(const MapElements::Args& args, Map&& map) {
  using Function = MapElements::Function;
  constexpr bool kIsDouble = std::is_same_v<T, double>;
  using Compute = std::conditional_t<kIsDouble, double, float>;
  switch (args.function) {
    case Function::kAdd:
      return map(T{}, Add<Compute>{static_cast<Compute>(args.alpha.real)});
    case Function::kMul:
      return map(T{}, Mul<Compute>{});
    case Function::kActivate:
      return DispatchActivation(args.gate.activation, [&](auto activation) {
        map(T{}, Activated<Compute, decltype(activation)::value, Sigmoid>{args.gate});
      });
    case Function::kGate:
      if constexpr (kIsDouble) {
        FailOnUnhandled(DataType::kFloat64);
      } else {
        return DispatchActivation(args.gate.activation, [&](auto activation) {
          map(T{}, Gated<decltype(activation)::value, Sigmoid>{args.gate});
        });
      }
  }
}

inline constexpr Features kIntegerArithmetic(kIntegers, kAddAndMul);

template <typename Map>
void DispatchIntegerArithmetic(const MapElements::Args& args, Map&& map) {
  DispatchSize(args.out.element_size(), [&](auto zero) {
    using Wide = std::common_type_t<decltype(zero), unsigned>;
    if (args.function == MapElements::Function::kAdd) {
      map(zero, Add<Wide>{static_cast<Wide>(args.alpha.integer)});
    } else {
      map(zero, Mul<Wide>{});
    }
  });
}

inline constexpr Features kIntegerRelu(kSignedIntegers, MapElements::Function::kActivate,
                                       Activation::kRelu);

template <typename Map>
void DispatchIntegerRelu(const MapElements::Args& args, Map&& map) {
  DispatchSize(args.out.element_size(), [&](auto zero) {
    using T = std::make_signed_t<decltype(zero)>;
    map(T{}, Activated<std::common_type_t<T, int>, Activation::kRelu>{args.gate});
  });
}

}  // namespace infini::ops::element
