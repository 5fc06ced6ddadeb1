#pragma once

// The functions of `MapElements` on single values, for the host and for GPUs.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "primitives/elementwise/elementwise.h"

namespace infini::ops::element {

inline constexpr double kInverseSqrt2 = 0.70710678118654752;
inline constexpr double kGeluLinear = 1.5957691216057307;  // 2 * sqrt(2 / pi)
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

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

template <typename T>
struct Relu {
  static constexpr int kInputs = 1;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T /*unused*/) const { return x < 0 ? 0 : x; }
};

template <typename T>
struct Gelu {
  static constexpr int kInputs = 1;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T /*unused*/) const {
    return x / 2 * (1 + std::erf(x * static_cast<T>(kInverseSqrt2)));
  }
};

// The rest are made of a sigmoid, which a back end may give in a cheaper form.
template <typename T>
struct Sigmoid {
  static constexpr int kInputs = 1;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T /*unused*/) const { return 1 / (1 + std::exp(-x)); }
};

template <typename T, typename SigmoidOf = Sigmoid<T>>
struct Silu {
  static constexpr int kInputs = 1;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T /*unused*/) const { return x * SigmoidOf()(x, x); }
};

template <typename T, typename SigmoidOf = Sigmoid<T>>
struct SiluAndMul {
  static constexpr int kInputs = 2;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T y) const { return x * SigmoidOf()(x, x) * y; }
};

// `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which does not cancel for negative `u`.
template <typename T, typename SigmoidOf = Sigmoid<T>>
struct GeluTanh {
  static constexpr int kInputs = 1;
  INFINI_OPS_HOST_DEVICE T operator()(T x, T /*unused*/) const {
    const T twice_u = x * (static_cast<T>(kGeluLinear) + static_cast<T>(kGeluCubic) * x * x);
    return x * SigmoidOf()(twice_u, twice_u);
  }
};

// Calls `map(T{}, function)`, where `T` is how elements are stored and `Compute` is the float type
// that `function` works in.
template <typename T, typename Compute, typename SigmoidOf = Sigmoid<Compute>, typename Map>
void DispatchOnFloats(const MapElements::Args& args, Map&& map) {
  using Function = MapElements::Function;
  switch (args.function) {
    case Function::kAdd:
      return map(T{}, Add<Compute>{static_cast<Compute>(args.alpha.real)});
    case Function::kMul:
      return map(T{}, Mul<Compute>{});
    case Function::kSiluAndMul:
      if constexpr (!std::is_same_v<T, double>) map(T{}, SiluAndMul<Compute, SigmoidOf>{});
      return;
    case Function::kRelu:
      return map(T{}, Relu<Compute>{});
    case Function::kSilu:
      return map(T{}, Silu<Compute, SigmoidOf>{});
    case Function::kSigmoid:
      return map(T{}, SigmoidOf{});
    case Function::kGelu:
      return map(T{}, Gelu<Compute>{});
    case Function::kGeluTanh:
      return map(T{}, GeluTanh<Compute, SigmoidOf>{});
  }
}

// The same for integers.
template <typename Map>
void DispatchOnIntegers(const MapElements::Args& args, Map&& map) {
  DispatchSize(args.out.element_size(), [&](auto zero) {
    using T = decltype(zero);
    using Wide = std::common_type_t<T, unsigned>;
    if (args.function == MapElements::Function::kAdd) {
      map(zero, Add<Wide>{static_cast<Wide>(args.alpha.integer)});
    } else if (args.function == MapElements::Function::kMul) {
      map(zero, Mul<Wide>{});
    } else {
      map(std::make_signed_t<T>{}, Relu<std::make_signed_t<Wide>>{});
    }
  });
}

}  // namespace infini::ops::element
