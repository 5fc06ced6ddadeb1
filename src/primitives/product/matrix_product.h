// The primitive that `linear`, `matmul` and `gemm` lower to.

#pragma once

#include <infini/ops/data_type.h>

#include <cstdint>
#include <string_view>

#include "core/float_formats.h"

namespace infini::ops {

// A batch of matrices. Strides are in elements, and may be zero or negative.
struct MatrixView {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  template <typename T>
  INFINI_OPS_HOST_DEVICE T* At(int64_t batch, int64_t row, int64_t column) const {
    return static_cast<T*>(data) + batch * batch_stride + row * row_stride + column * column_stride;
  }
};

// `out = alpha * a @ b + beta * addend` for each matrix of a batch, summed in at least fp32 and
// rounded once.
//
// A kernel may rely on the following:
// - `batch`, `m` and `n` are positive. `k` may be 0, and then `a` and `b` may be null.
// - `out` overlaps neither `a` nor `b`. `addend` is disjoint from `out`, or exactly `out`.
// - `addend.data` is null exactly when `beta` is 0. A bias, or a single row, has `row_stride` 0.
// - An `out` that is dense only along its columns, or has one column, arrives as the transposed
//   problem.
// - The stride of a row or column dimension of size 1 is the one a dense `linear` would have:
//   `a`, `addend` and `out` row-major, `b` column-major. With a `batch` of 1, `batch_stride` is 0.
struct MatrixProduct {
  static constexpr std::string_view kName = "matrix_product";

  struct Args {
    DataType dtype = DataType::kFloat32;  // fp16, bf16 or fp32, for all four operands.
    int64_t batch = 1;
    int64_t m = 0;
    int64_t n = 0;
    int64_t k = 0;
    MatrixView a;       // [m, k]
    MatrixView b;       // [k, n]. A weight `[n, k]` has `row_stride` 1 and `column_stride` k.
    MatrixView addend;  // [m, n]
    MatrixView out;     // [m, n]
    float alpha = 1;
    float beta = 0;
  };
};

// The primitive behind `cutlass_scaled_mm`: `out = scale_a * scale_b * (a @ b) + bias`, with an
// exact integer product. `m` and `n` are positive, `k` may be 0, and `out` overlaps no input.
struct ScaledInt8Product {
  static constexpr std::string_view kName = "scaled_int8_product";

  // The longest sum of products of two int8 that cannot overflow an int32.
  static constexpr int64_t kMaxDepth = (int64_t{1} << 17) - 1;

  struct Args {
    DataType dtype = DataType::kBFloat16;  // fp16 or bf16, for `bias` and `out`.
    int64_t m = 0;
    int64_t n = 0;
    int64_t k = 0;       // At most `kMaxDepth`.
    MatrixView a;        // int8 [m, k], usually row-major.
    MatrixView b;        // int8 [k, n], usually column-major.
    MatrixView scale_a;  // fp32, broadcast to [m, n]; its `column_stride` is 0.
    MatrixView scale_b;  // fp32, broadcast to [m, n]; its `row_stride` is 0.
    MatrixView bias;     // Broadcast to [m, n]; its `row_stride` is 0. May be null.
    MatrixView out;      // [m, n]
  };
};

}  // namespace infini::ops
