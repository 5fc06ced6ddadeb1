#pragma once

// Tensor cores give a hidden value a weight of zero, and zero times NaN or infinity is NaN. So a
// value that only some rows of a tile see can leak into the others. The general kernel skips hidden
// values. It follows the tensor-core kernels and does such tiles again; with none it ends at once.
// Only the Hopper prefill kernel needs no such pass: see sm90/prefill/redo.cuh.

#include "gpu/base/device.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

// Whether the rows that share a KV head may see different keys.
inline bool CanLeakHiddenNans(const Attention::Args& args) {
  const bool has_mask = args.mask.data != nullptr;
  return (args.max_queries > 1 &&
          (args.HasWindow() || (has_mask && args.mask.token_stride != 0))) ||
         (has_mask && args.group_size() > 1 && args.mask.head_stride != 0);
}

// In `ZeroedCounters`. It saves searching a large output.
struct NanAlarm {
  unsigned is_raised;
  unsigned blocks_done;
};

// Computes again each tile of `out` that holds a NaN. Given an `alarm`, it looks only if the kernel
// before has raised it, and clears it.
void RedoTilesWithNans(const Context& context, const Attention::Args& args, NanAlarm* alarm);

}  // namespace infini::ops::gpu
