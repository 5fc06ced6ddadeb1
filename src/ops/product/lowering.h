// From tensors of any rank to `MatrixProduct`s, which have one batch dimension.

#pragma once

#include "core/context.h"
#include "infini/ops/tensor.h"
#include "primitives/product/matrix_product.h"

namespace infini::ops {

// `out = alpha * a @ b + beta * addend`, on checked tensors of rank 2 or more. The leading
// dimensions of the factors broadcast to those of `out`, and `addend` broadcasts to
// `[..., a's rows, b's columns]`.
struct TensorProduct {
  const Tensor& a;
  const Tensor& b;
  const Tensor* addend;
  const Tensor& out;
  float alpha = 1;
  float beta = 1;
};

using ProductRunner = void (*)(const Context& context, const MatrixProduct::Args& args);

// Calls `run` as few times as the strides allow, never with a transposed problem. `n` is taken
// from `b`, so `out` may be narrower if `run` knows why.
void ForEachProduct(const Context& context, const TensorProduct& product, ProductRunner run);

// Runs the `MatrixProduct` kernels.
void RunTensorProduct(const Context& context, const TensorProduct& product);

}  // namespace infini::ops
