#pragma once

// The form in which `Product` promises its kernels a float product.

#include <utility>

#include "primitives/product/product.h"

namespace infini::ops {

// The stride of a dimension of size 1 means nothing, so it gets the one that fast kernels look for.
inline void NormalizeStrides(Product::Args& args) {
  if (args.k == 1) args.a.column_stride = args.b.row_stride = 1;
  if (args.n == 1) {
    args.b.column_stride = args.k;
    args.epilogue.addend.column_stride = args.out.column_stride = 1;
  }
  if (args.m == 1) {
    args.a.row_stride = args.k;
    args.epilogue.addend.row_stride = 0;
    args.out.row_stride = args.n;
  }
}

// A product with normalized strides, or its transpose. Kernels are tuned for rows of `out` that are
// dense, and for few of them rather than few columns.
inline Product::Args Oriented(Product::Args args) {
  const bool dense_columns = args.out.row_stride == 1 && args.out.column_stride != 1;
  const bool can_transpose = !args.epilogue.is_gated && !args.b.format;
  if (!can_transpose || args.m == 1 || (args.n > 1 && !dense_columns)) return args;
  std::swap(args.a, args.b);
  std::swap(args.m, args.n);
  MatrixView* const views[] = {&args.a, &args.b, &args.epilogue.addend, &args.out};
  for (MatrixView* view : views) std::swap(view->row_stride, view->column_stride);
  NormalizeStrides(args);
  return args;
}

}  // namespace infini::ops
