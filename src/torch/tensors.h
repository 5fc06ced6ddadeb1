#pragma once

// Our views as ATen tensors, and ATen's results back in our views.

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "infini/ops/tensor.h"
#include "infini/ops/value.h"

namespace infini::ops::torch_backend {

c10::ScalarType ToScalarType(DataType dtype);
c10::Scalar ToAten(const Scalar& scalar);

// ATen has no negative strides.
bool CanShare(const Tensor& tensor);

// The same memory if `CanShare`, as a tensor that ATen refuses to resize. Otherwise a copy.
at::Tensor Borrow(const Tensor& tensor);
std::optional<at::Tensor> Borrow(const std::optional<Tensor>& tensor);

// Whether `borrowed` is still the view that `Borrow(tensor)` made.
bool StillViews(const at::Tensor& borrowed, const Tensor& tensor);

// Refuses an output that has not the result's shape and dtype.
void RequireFits(std::string_view name, const Tensor& out, const at::Tensor& result);

// Copies `result`, converted and broadcast, unless it is `out` already.
void Store(const at::Tensor& result, const Tensor& out);

}  // namespace infini::ops::torch_backend
