#pragma once

// Gates on whole vectors of a 16-bit float, with the activation chosen at run time.

#include "gpu/base/launch.h"
#include "gpu/base/vector.cuh"
#include "gpu/elementwise/activation.cuh"

namespace infini::ops::gpu {

// Whether `g` and `u` alternate in rows that start at whole vectors.
inline bool AreAlignedPairs(const Tensor& g, const Tensor& u) {
  if (g.ndim() == 0 || g.stride(-1) != 2 || g.strides() != u.strides() ||
      DataAs<char>(u) != DataAs<char>(g) + g.element_size()) {
    return false;
  }
  Tensor::Strides strides = g.strides();
  strides.back() = 1;
  return HasAlignedRows({g.address(), g.shape(), g.dtype(), g.device(), strides}, kVectorBytes);
}

// From two neighbouring vectors of pairs, to the first of each pair and the second of each.
template <typename T>
__device__ __forceinline__ void Deinterleave(Vector<T, 8>& first, Vector<T, 8>& second) {
  const auto lows = [](unsigned a, unsigned b) { return (a & 0xffff) | b << 16; };
  const auto highs = [](unsigned a, unsigned b) { return a >> 16 | (b & 0xffff0000); };
  const uint4 a = first.word, b = second.word;
  first.word = {lows(a.x, a.y), lows(a.z, a.w), lows(b.x, b.y), lows(b.z, b.w)};
  second.word = {highs(a.x, a.y), highs(a.z, a.w), highs(b.x, b.y), highs(b.z, b.w)};
}

// Replaces `g` by the results. For `kGateActivations`.
template <typename T, int kSize, int kCount>
__device__ __forceinline__ void GateVectors(const Gate& gate, Vector<T, kSize> (&g)[kCount],
                                            const Vector<T, kSize> (&u)[kCount]) {
  const auto apply = [&](auto activation) {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      float gates[kSize], ups[kSize];
      g[v].ToFloats(gates);
      u[v].ToFloats(ups);
      g[v] = Vector<T, kSize>::Generate(
          [&](int i) { return ApplyGate<decltype(activation)::value, T>(gate, gates[i], ups[i]); });
    }
  };
  switch (gate.activation) {
    case Activation::kSilu:
      return apply(ActivationConstant<Activation::kSilu>{});
    case Activation::kGelu:
      return apply(ActivationConstant<Activation::kGelu>{});
    case Activation::kGeluTanh:
      return apply(ActivationConstant<Activation::kGeluTanh>{});
    case Activation::kSiluClamp:
      return apply(ActivationConstant<Activation::kSiluClamp>{});
    case Activation::kRelu:
    case Activation::kSigmoid:
      return;
  }
}

}  // namespace infini::ops::gpu
