#pragma once

#include <cstdint>

#include "gpu/base/index_guard.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu {

// Checks what a product reads on the device: the ends of ragged groups, and the tags of packed
// weights. Use it only after `WaitForPreviousKernel`.
class GroupGuard {
 public:
  explicit GroupGuard(const Context& context)
      : offs_(context, "offs"), packed_(context, "packed") {}

  // Called by all threads of one block, or by its first `threads`.
  __device__ void CheckEnds(const Product::Args& args) const { CheckEnds(args, blockDim.x); }
  __device__ void CheckEnds(const Product::Args& args, int threads) const {
    if (!args.groups.is_ragged) return;
    for (std::int64_t group = threadIdx.x; group < args.groups.count; group += threads) {
      args.groups.CheckEnd(group, args.m,
                           [&](std::int64_t end, std::int64_t limit) { offs_.Check(end, limit); });
    }
  }

  // Whether the tile has weights to read. Those under a foreign tag count as zeros.
  __device__ bool HasWeights(const Product::Args& args, const RowTile& tile) const {
    if (tile.is_padding) return false;
    if (!args.b.format || args.b.format.IsTagOf(args.b.At<const char>(tile.group, 0, 0)))
      return true;
    packed_.Report(tile.group, kForeignTag);
    return false;
  }

 private:
  IndexGuard offs_;
  IndexGuard packed_;
};

}  // namespace infini::ops::gpu
