#pragma once

// The shapes of the Hopper prefill kernel for fp16 and bf16: the fastest measured on an H100.

#include <algorithm>

#include "gpu/attention/sm90/prefill/kernel.cuh"

namespace infini::ops::gpu::prefill {

// The softmax outweighs the products here, and a third consumer hides it: 20% faster than two.
struct Shape64 {
  static constexpr int kHeadDim = 64, kValueDim = 64;
  static constexpr int kConsumers = 3, kBlockKeys = 128, kStages = 4;
  static constexpr bool kQueriesInRegisters = false;
};

// Queries in registers free their buffer for the next tile's: 7% faster at 1024 causal tokens.
struct Shape128 {
  static constexpr int kHeadDim = 128, kValueDim = 128;
  static constexpr int kConsumers = 2, kBlockKeys = 128, kStages = 3;
  static constexpr bool kQueriesInRegisters = true;
};

// It moves as much as `Shape128`, but multiplies a quarter less.
struct Shape96 : Shape128 {
  static constexpr int kHeadDim = 96, kValueDim = 96;
};

// Multi-head latent attention, whose keys carry 64 more dimensions for their position.
struct Shape192 {
  static constexpr int kHeadDim = 192, kValueDim = 128;
  static constexpr int kConsumers = 2, kBlockKeys = 128, kStages = 2;
  static constexpr bool kQueriesInRegisters = false;
};

struct Shape256 {
  static constexpr int kHeadDim = 256, kValueDim = 256;
  static constexpr int kConsumers = 2, kBlockKeys = 80, kStages = 2;
  static constexpr bool kQueriesInRegisters = false;
};

template <bool kScored>
HopperVariant HalfFloatVariant(const Attention::Args& args) {
  return DispatchHalfFloat(args.dtype, [&](auto zero) {
    using Inputs = HalfInputs<decltype(zero), kScored>;
    const int dim = std::max(args.head_dim, args.value_dim);
    if (dim <= 64) return VariantOf<Inputs, Shape64>();
    if constexpr (!kScored) {
      if (dim <= 96) return VariantOf<Inputs, Shape96>();
    }
    if (dim <= 128) return VariantOf<Inputs, Shape128>();
    if (dim <= 192 && args.value_dim <= 128) return VariantOf<Inputs, Shape192>();
    return VariantOf<Inputs, Shape256>();
  });
}

}  // namespace infini::ops::gpu::prefill
