#pragma once

// For operators that can be called without `out`.

#include <type_traits>
#include <utility>

#include "infini/ops/tensor.h"

namespace infini::ops::detail {

// What `T::Empty` gives. It does not exist for a mere view, which cannot allocate.
template <typename T>
using Owner = decltype(T::Empty(std::declval<const Tensor::Shape&>(), DataType(), Device()));

template <typename T>
Owner<T> EmptyLike(const Tensor& source, const Tensor::Shape& shape) {
  return T::Empty(shape, source.dtype(), source.device());
}

}  // namespace infini::ops::detail
