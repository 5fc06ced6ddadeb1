#pragma once

// The second kernel of a product whose first left its sums, or parts of them, in scratch memory.
// Its groups are never ragged.

#include <cstdint>
#include <type_traits>

#include "gpu/base/items.cuh"
#include "gpu/product/epilogue.cuh"

namespace infini::ops::gpu {

// Each sum is the total of `count` parts, `stride` elements apart.
struct SumParts {
  MatrixView first;
  int count = 1;
  std::int64_t stride = 0;
};

// A thread adds the parts, in order, of `kHeld` sums that lie a warp's width apart.
template <typename T, typename Sum, int kHeld, bool kIsScaled>
__global__ void FinishSumsKernel(const Product::Args args, const SumParts parts, std::int64_t items,
                                 Divisor runs_per_row, Divisor rows) {
  ForEachItem(items, [&](std::int64_t item) {
    std::int64_t group = item / kWarpSize;
    const std::int64_t first = runs_per_row.Split(group) * kHeld * kWarpSize + item % kWarpSize;
    const std::int64_t row = rows.Split(group);
    const Sum* part = parts.first.At<const Sum>(group, row, first);
    Sum sums[kHeld] = {};
#pragma unroll(8 / kHeld)
    for (int left = parts.count; left > 0; --left, part += parts.stride) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (first + i * kWarpSize < args.n) sums[i] += part[i * kWarpSize];
      }
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const std::int64_t column = first + i * kWarpSize;
      if (column >= args.n) continue;
      const Place at{group, row, column};
      StoreSum<T>(args, at,
                  kIsScaled ? ApplyScales(args, at, sums[i]) : static_cast<float>(sums[i]));
    }
  });
}

// `kHeld` is 8 for many sums of one part, and 1 for few sums of many. `kIsScaled` is for the raw
// sums of 8-bit factors.
template <typename T, typename Sum, int kHeld, bool kIsScaled = std::is_integral_v<Sum>>
void FinishSums(const Context& context, const Product::Args& args, const SumParts& parts) {
  const auto runs_per_row = CeilDiv<std::int64_t>(args.n, kHeld * kWarpSize);
  const std::int64_t items = args.groups.count * args.m * runs_per_row * kWarpSize;
  Launch(context, FinishSumsKernel<T, Sum, kHeld, kIsScaled>, ShapeForItems(items), args, parts,
         items, Divisor(runs_per_row), Divisor(args.m));
}

}  // namespace infini::ops::gpu
