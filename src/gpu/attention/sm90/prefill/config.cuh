#pragma once

// What a variant of the Hopper prefill kernel is compiled for: its inputs and its shape.

#include "core/float_formats.h"

namespace infini::ops::gpu::prefill {

// `Key` is what `wgmma` takes queries and keys as, and `Value` what it takes weights and values as.

// All fp16 or all bf16. With `kIsScored` it takes any scale, a soft cap, ALiBi and a mask.
template <typename T, bool kIsScored>
struct HalfInputs {
  using Key = T;
  using Value = T;
  static constexpr bool kWidensKeys = false, kWidensValues = false;
  static constexpr bool kScored = kIsScored, kTakesMasks = kIsScored;
  static constexpr int kNarrowStages = 0;
};

// fp16 or bf16 queries on an fp8 cache, which is fetched into a ring of its own and widened.
template <int kStages>
struct Float8Cache {
  using Key = Half;
  using Value = Half;
  static constexpr bool kWidensKeys = true, kWidensValues = true;
  static constexpr bool kScored = true, kTakesMasks = false;
  static constexpr int kNarrowStages = kStages;
};

// All e4m3. Values are still widened, since `wgmma` transposes only 16-bit operands.
template <int kStages>
struct Float8Inputs {
  using Key = Float8E4M3;
  using Value = Half;
  static constexpr bool kWidensKeys = false, kWidensValues = true;
  static constexpr bool kScored = true, kTakesMasks = false;
  static constexpr int kNarrowStages = kStages;
};

// Heads are padded with zeros to the sizes in `Shape`. A step takes its `kBlockKeys` keys.
template <typename Inputs, typename Shape>
struct HopperConfig : Inputs, Shape {};

}  // namespace infini::ops::gpu::prefill
