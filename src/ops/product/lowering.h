// From tensors of any rank to `Product`s, which have one dimension of groups.

#pragma once

#include <optional>

#include "core/context.h"
#include "infini/ops/tensor.h"
#include "primitives/product/product.h"

namespace infini::ops {

// `out = alpha * a @ b + beta * addend`, on checked float tensors of rank 2 or more. The leading
// dimensions of the factors broadcast to those of `out`, and `addend` broadcasts to
// `[..., a's rows, b's columns]`. With a gate, `out` has half of `b`'s columns.
struct TensorProduct {
  const Tensor& a;
  const Tensor& b;
  const Tensor* addend;
  const Tensor& out;
  float alpha = 1;
  float beta = 1;
  std::optional<Gate> gate = std::nullopt;
};

// Runs `Product` as few times as the strides allow.
void RunTensorProduct(const Context& context, const TensorProduct& product);

// The same for `input` `[..., K]` and `out` `[..., N]`, where `weights` already has `n`, `b`, the
// epilogue and the groups.
void RunOnRows(const Context& context, const Product::Args& weights, const Tensor& input,
               const Tensor& out);

}  // namespace infini::ops
