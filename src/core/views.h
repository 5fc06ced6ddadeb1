#pragma once

// Other views of a tensor's memory, named as in PyTorch. `dim` may be negative.

#include <cstdint>
#include <optional>

#include "infini/ops/tensor.h"

namespace infini::ops {

// `tensor.size(dim)`, signed as kernels' index arithmetic is.
inline std::int64_t Dim(const Tensor& tensor, Tensor::Index dim) {
  return static_cast<std::int64_t>(tensor.size(dim));
}

template <typename T>
T* DataAs(const Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

Tensor Narrow(const Tensor& tensor, Tensor::Index dim, std::int64_t start, std::int64_t length);
Tensor Select(const Tensor& tensor, Tensor::Index dim, std::int64_t index);
Tensor Transpose(const Tensor& tensor, Tensor::Index a, Tensor::Index b);
Tensor Unsqueeze(const Tensor& tensor, Tensor::Index dim);

// Splits `dim` in two: `[outer, inner]`, whose product must be its size.
Tensor Unflatten(const Tensor& tensor, Tensor::Index dim, std::int64_t outer, std::int64_t inner);

// Repeats the tensor to `shape` with zero strides, or gives nothing if it does not broadcast.
std::optional<Tensor> BroadcastTo(const Tensor& tensor, const Tensor::Shape& shape);

// The shape that both broadcast to, if there is one.
std::optional<Tensor::Shape> BroadcastShapes(const Tensor::Shape& a, const Tensor::Shape& b);

// Whether the last dimension has stride 1 and every row starts at a multiple of `bytes`.
bool HasAlignedRows(const Tensor& tensor, std::int64_t bytes);

}  // namespace infini::ops
