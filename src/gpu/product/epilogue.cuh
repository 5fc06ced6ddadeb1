#pragma once

// From a finished sum to an element of `out`. `StoreSum` does all of it, and a kernel that loads
// its own addends or makes its own stores takes the parts. The packed kernels, and Hopper's for
// ragged groups or 8-bit factors, add at most a bias, and do so themselves.

#include <cstdint>

#include "gpu/elementwise/activation.cuh"
#include "primitives/product/product.h"

namespace infini::ops::gpu {

__device__ __forceinline__ float ScaleAndAdd(const Epilogue& epilogue, float sum, float addend) {
  return fmaf(epilogue.beta, addend, epilogue.alpha * sum);
}

// The only gate that dense float kernels fuse. `ProductThenGate` serves the others.
inline constexpr Activation kFusedActivation = Activation::kSilu;

template <typename T>
__device__ __forceinline__ T FusedGate(const Epilogue& epilogue, T gate, T up) {
  return FromFloat<T>(ApplyGate<kFusedActivation, T>(epilogue.gate, ToFloat(gate), ToFloat(up)));
}

// A place in the `[m, n]` result of one group.
struct Place {
  std::int64_t group;
  std::int64_t row;
  std::int64_t column;
};

// For the raw sums of 8-bit factors.
template <typename Sum>
__device__ __forceinline__ float ApplyScales(const Product::Args& args, const Place& at, Sum sum) {
  return static_cast<float>(sum) * args.b.scales.At(at.group, at.column) *
         args.a.scales.At(at.group, at.row);
}

// `T` is the addend's dtype.
template <typename T>
__device__ __forceinline__ float FinishSum(const Product::Args& args, const Place& at, float sum) {
  const Epilogue& epilogue = args.epilogue;
  if (epilogue.addend.data == nullptr) return epilogue.alpha * sum;
  return ScaleAndAdd(epilogue, sum,
                     ToFloat(*epilogue.addend.At<const T>(at.group, at.row, at.column)));
}

// From here on, `T` is `args.dtype`.
template <typename T>
__device__ __forceinline__ void StoreOutput(const Product::Args& args, const Place& at,
                                            float value) {
  const std::int64_t offset = args.out.Offset(at.group, at.row, at.column);
  if (sizeof(T) < sizeof(float) && args.has_float32_output) {
    static_cast<float*>(args.out.data)[offset] = value;
  } else {
    static_cast<T*>(args.out.data)[offset] = FromFloat<T>(value);
  }
}

template <typename T>
__device__ __forceinline__ void StoreSum(const Product::Args& args, const Place& at, float sum) {
  const bool is_wider = sizeof(T) < sizeof(float) && args.epilogue.has_float32_addend;
  StoreOutput<T>(args, at,
                 is_wider ? FinishSum<float>(args, at, sum) : FinishSum<T>(args, at, sum));
}

template <typename T>
__device__ __forceinline__ void StoreSum(const Product::Args& args, const Place& at,
                                         std::int32_t sum) {
  StoreSum<T>(args, at, ApplyScales(args, at, sum));
}

// The same for a kernel that takes its rows from `Groups::Tile`.
template <typename T, typename Sum>
__device__ __forceinline__ void StoreSum(const Product::Args& args, const RowTile& tile, int row,
                                         std::int64_t column, Sum sum) {
  const Place at{tile.group, tile.first_row + row, column};
  if (tile.is_padding) return StoreOutput<T>(args, at, 0);
  StoreSum<T>(args, at, sum);
}

}  // namespace infini::ops::gpu
