#pragma once

#include <cstddef>

#include "gpu/attention/sm90/prefill/params.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

// What the host needs to know of one instantiation of the kernel.
struct HopperVariant {
  void (*kernel)(HopperParams);
  size_t shared_bytes;
  int consumers;
  int block_keys;
  int value_dim;
};

// Declines a call that the decode kernel does better, or whose tensors TMA cannot fetch.
bool LaunchHopper(const Context& context, const Attention::Args& args,
                  const HopperVariant& variant);

}  // namespace infini::ops::gpu::prefill
