#pragma once

// The layouts and sizes that the product kernels share out among themselves.

#include <cstdint>

#include "primitives/product/matrix_product.h"

namespace infini::ops::gpu {

// One product whose sum runs along contiguous memory in both operands, as in `linear`.
inline bool IsLinear(const MatrixProduct::Args& args) {
  return args.batch == 1 && args.k > 0 && args.a.column_stride == 1 && args.b.row_stride == 1;
}

// Whether each row of `a` and column of `b` is a whole number of aligned 16-byte vectors.
inline bool IsVectorLinear(const MatrixProduct::Args& args) {
  const std::int64_t vector = args.dtype == DataType::kFloat32 ? 4 : 8;
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(args.a.data) | reinterpret_cast<std::uintptr_t>(args.b.data);
  return IsLinear(args) && addresses % 16 == 0 &&
         (args.k | args.a.row_stride | args.b.column_stride) % vector == 0;
}

// The rows that the portable kernel for few rows serves with one reading of the weights.
inline constexpr int kDotRows = 4;

// Up to this many rows, a product is bound by reading its weights.
inline constexpr int kFewRows = 64;

inline bool HasFewRows(const MatrixProduct::Args& args) {
  return IsLinear(args) && args.m <= kFewRows;
}

// Tensor cores truncate every partial sum, so their error grows faster than that of rounding. Past
// this many terms in one accumulator it can show in an fp16 result near zero.
inline constexpr int kLongestTruncatedSum = 2048;

inline bool HasLongHalfSums(const MatrixProduct::Args& args) {
  return args.dtype == DataType::kFloat16 && args.k > kLongestTruncatedSum;
}

}  // namespace infini::ops::gpu
