#pragma once

// From a finished sum to an element of `out`, for every product kernel.

#include <cstdint>

#include "gpu/base/fast_math.cuh"
#include "primitives/product/matrix_product.h"

namespace infini::ops::gpu {

template <typename T>
__device__ __forceinline__ T FinishSum(const MatrixProduct::Args& args, std::int64_t batch,
                                       std::int64_t row, std::int64_t column, float sum) {
  sum *= args.alpha;
  if (args.addend.data != nullptr) {
    sum = fmaf(args.beta, ToFloat(*args.addend.At<const T>(batch, row, column)), sum);
  }
  return FromFloat<T>(sum);
}

template <typename T>
__device__ __forceinline__ void StoreSum(const MatrixProduct::Args& args, std::int64_t batch,
                                         std::int64_t row, std::int64_t column, float sum) {
  *args.out.At<T>(batch, row, column) = FinishSum<T>(args, batch, row, column, sum);
}

template <typename T>
__device__ __forceinline__ void StoreSum(const ScaledInt8Product::Args& args, std::int64_t batch,
                                         std::int64_t row, std::int64_t column, std::int32_t sum) {
  float value = static_cast<float>(sum) * *args.scale_b.At<const float>(batch, row, column) *
                *args.scale_a.At<const float>(batch, row, column);
  if (args.bias.data != nullptr) value += ToFloat(*args.bias.At<const T>(batch, row, column));
  *args.out.At<T>(batch, row, column) = FromFloat<T>(value);
}

template <typename T>
__device__ __forceinline__ T SiluTimes(T gate, T up) {
  const float x = ToFloat(gate);
  return FromFloat<T>(x * FastSigmoid(x) * ToFloat(up));
}

}  // namespace infini::ops::gpu
