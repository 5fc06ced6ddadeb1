#pragma once

// The layouts and sizes that the product kernels share out among themselves.

#include <cstdint>

#include "primitives/product/product.h"

namespace infini::ops::gpu {

// The sum runs along contiguous memory in both factors, as in `linear`, and there is no batch.
inline bool IsLinear(const Product::Args& args) {
  return (args.groups.is_ragged || args.groups.count == 1) && args.k > 0 &&
         args.a.column_stride == 1 && (args.b.format || args.b.row_stride == 1);
}

// Whether each row of `a` and column of `b` is also a whole number of aligned 16-byte vectors.
inline bool IsVectorLinear(const Product::Args& args) {
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(args.a.data) | reinterpret_cast<std::uintptr_t>(args.b.data);
  const auto sizes = static_cast<std::uintptr_t>(args.k | args.a.row_stride | args.b.column_stride |
                                                 args.b.group_stride);
  return IsLinear(args) && (addresses | sizes * kDataTypeToSize.at(args.a.dtype)) % 16 == 0;
}

// Whether rows of `width` elements are each a whole number of aligned 16-byte vectors.
inline bool HasWholeVectors(const MatrixView& rows, std::int64_t width,
                            std::int64_t element_bytes) {
  const auto sizes = static_cast<std::uintptr_t>((width | rows.row_stride) * element_bytes);
  return rows.column_stride == 1 && (reinterpret_cast<std::uintptr_t>(rows.data) | sizes) % 16 == 0;
}

// Whether nothing but a bias, if that, is added to the plain product.
inline bool HasAtMostBias(const Epilogue& epilogue) {
  return epilogue.alpha == 1 && (epilogue.addend.data == nullptr ||
                                 (epilogue.beta == 1 && epilogue.addend.row_stride == 0));
}

// The rows that the portable kernel for few rows serves with one reading of the weights. Up to
// here, no library beats it.
inline constexpr int kDotRows = 4;

inline bool SuitsDotProduct(const Product::Args& args) {
  return IsLinear(args) && args.m <= kDotRows;
}

// Up to this many rows, a product is bound by reading its weights.
inline constexpr int kFewRows = 64;

}  // namespace infini::ops::gpu
