#pragma once

// The ragged streaming product for an expert layer that has not sorted its slots.

#include "gpu/experts/layer/expert_of_slot.cuh"
#include "primitives/product/product.h"

namespace infini::ops::gpu::streaming::ragged {

inline constexpr Features kFeatures(kHalfFloats, DataType::kFloat8E4M3, kGateActivations,
                                    Product::Feature::kRaggedGroups, Product::Feature::kDepthScales,
                                    Product::Feature::kInterleavedGate,
                                    Product::Feature::kFloat32Addend);

// In place of the ends of groups: each row of `out` is a slot, and has that slot's expert.
struct Slots {
  static constexpr int kMost = 256;

  ExpertOfSlot expert_of;
  // The first product's `a` has a row for each token, and the second's for each slot. The second
  // starts only when all that came before the first has ended, so it reads ids and weights at once.
  // In the same way, a kernel after the second may read what the first wrote.
  bool is_first = false;
  int* rows = nullptr;  // The first writes each slot's own number there, or -1 without an expert.
};

// What can be told of a product with `kFeatures` before it has an `a` and an `out`.
bool TakesWeights(const Product::Args& args);

// False, with nothing done, if TMA cannot address a factor.
bool LaunchOnSlots(const Context& context, const Product::Args& args, const Slots& slots);

}  // namespace infini::ops::gpu::streaming::ragged
