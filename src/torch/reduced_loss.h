#pragma once

#include "core/arguments.h"

namespace infini::ops::torch_backend {

// ATen's `out` form of a reduced loss takes an output shaped as its input, and leaves the result in
// the first element. Gives that element of such an `out`, and any other as it is.
inline Tensor PlaceOfReducedLoss(const Arguments& arguments, const Tensor& out) {
  const Tensor input = arguments["input"];
  if (out.numel() == 0 || out.shape() != input.shape()) return out;
  return {out.address(), Tensor::Shape{}, out.dtype(), out.device(), Tensor::Strides{}};
}

}  // namespace infini::ops::torch_backend
