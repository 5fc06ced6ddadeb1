#pragma once

// Gates for the epilogues of other kernels. `Stored` is the type that the result is rounded to: the
// 16-bit floats get a cheaper sigmoid than `float` does.

#include <cmath>
#include <type_traits>

#include "gpu/base/fast_math.cuh"
#include "primitives/elementwise/activation.h"

namespace infini::ops::gpu {

struct NarrowSigmoid {
  __device__ __forceinline__ static float Of(float x) { return FastSigmoid(x); }
  __device__ __forceinline__ static float Gaussian(float x) { return FastNormalCdf(x); }
};

template <typename Stored>
using SigmoidFor = std::conditional_t<sizeof(Stored) <= 2, NarrowSigmoid, element::ExactSigmoid>;

// For a kernel that is compiled for one activation.
template <Activation kActivation, typename Stored = Half>
__device__ __forceinline__ float ApplyGate(const Gate& gate, float g, float u) {
  return element::ApplyGate<kActivation, SigmoidFor<Stored>>(gate, g, u);
}

template <typename Stored = Half>
__device__ __forceinline__ float ApplyGate(const Gate& gate, float g, float u) {
  switch (gate.activation) {
    case Activation::kRelu:
      return ApplyGate<Activation::kRelu, Stored>(gate, g, u);
    case Activation::kSigmoid:
      return ApplyGate<Activation::kSigmoid, Stored>(gate, g, u);
    case Activation::kSilu:
      return ApplyGate<Activation::kSilu, Stored>(gate, g, u);
    case Activation::kGelu:
      return ApplyGate<Activation::kGelu, Stored>(gate, g, u);
    case Activation::kGeluTanh:
      return ApplyGate<Activation::kGeluTanh, Stored>(gate, g, u);
    case Activation::kSiluClamp:
      return ApplyGate<Activation::kSiluClamp, Stored>(gate, g, u);
  }
  return NAN;
}

}  // namespace infini::ops::gpu
