#include "core/views.h"

#include <utility>

namespace infini::ops {
namespace {

std::size_t Wrap(const Tensor& tensor, Tensor::Index dim, std::size_t rank) {
  const std::size_t wrapped = static_cast<std::size_t>(dim) + (dim < 0 ? rank : 0);
  if (wrapped >= rank) detail::FailOnDimension(tensor, dim);
  return wrapped;
}

// The parts of a view while it is being changed.
struct Draft {
  explicit Draft(const Tensor& tensor)
      : source(tensor), data(tensor.address()), shape(tensor.shape()), strides(tensor.strides()) {}

  void Advance(std::size_t dim, std::int64_t steps) {
    if (data.pointer == nullptr) return;
    data.pointer = static_cast<char*>(data.pointer) +
                   steps * strides[dim] * static_cast<std::int64_t>(source.element_size());
  }

  void Insert(std::size_t dim, Tensor::Size size, Tensor::Stride stride) {
    shape.insert(shape.begin() + dim, size);
    strides.insert(strides.begin() + dim, stride);
  }

  Tensor Finish() const { return {data, shape, source.dtype(), source.device(), strides}; }

  const Tensor& source;
  Tensor::Address data;
  Tensor::Shape shape;
  Tensor::Strides strides;
};

}  // namespace

Tensor Narrow(const Tensor& tensor, Tensor::Index dim, std::int64_t start, std::int64_t length) {
  const std::size_t at = Wrap(tensor, dim, tensor.ndim());
  Draft view(tensor);
  view.Advance(at, start);
  view.shape[at] = length;
  return view.Finish();
}

Tensor Select(const Tensor& tensor, Tensor::Index dim, std::int64_t index) {
  const std::size_t at = Wrap(tensor, dim, tensor.ndim());
  Draft view(tensor);
  view.Advance(at, index);
  view.shape.erase(view.shape.begin() + at);
  view.strides.erase(view.strides.begin() + at);
  return view.Finish();
}

Tensor Transpose(const Tensor& tensor, Tensor::Index a, Tensor::Index b) {
  const std::size_t first = Wrap(tensor, a, tensor.ndim());
  const std::size_t second = Wrap(tensor, b, tensor.ndim());
  Draft view(tensor);
  std::swap(view.shape[first], view.shape[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view.Finish();
}

Tensor Unsqueeze(const Tensor& tensor, Tensor::Index dim) {
  Draft view(tensor);
  view.Insert(Wrap(tensor, dim, tensor.ndim() + 1), 1, 0);
  return view.Finish();
}

Tensor Unflatten(const Tensor& tensor, Tensor::Index dim, std::int64_t outer, std::int64_t inner) {
  const std::size_t at = Wrap(tensor, dim, tensor.ndim());
  Draft view(tensor);
  view.shape[at] = inner;
  view.Insert(at, outer, view.strides[at] * inner);
  return view.Finish();
}

std::optional<Tensor> BroadcastTo(const Tensor& tensor, const Tensor::Shape& shape) {
  if (tensor.ndim() > shape.size()) return std::nullopt;
  const std::size_t added = shape.size() - tensor.ndim();
  Tensor::Strides strides(shape.size());
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    if (tensor.shape()[dim] == shape[added + dim]) {
      strides[added + dim] = tensor.strides()[dim];
    } else if (tensor.shape()[dim] != 1) {
      return std::nullopt;
    }
  }
  return Tensor(tensor.address(), shape, tensor.dtype(), tensor.device(), strides);
}

std::optional<Tensor::Shape> BroadcastShapes(const Tensor::Shape& a, const Tensor::Shape& b) {
  const Tensor::Shape& shorter = a.size() < b.size() ? a : b;
  Tensor::Shape shape = a.size() < b.size() ? b : a;
  for (std::size_t dim = 0; dim < shorter.size(); ++dim) {
    Tensor::Size& size = shape[shape.size() - shorter.size() + dim];
    if (size == 1) size = shorter[dim];
    if (shorter[dim] != 1 && shorter[dim] != size) return std::nullopt;
  }
  return shape;
}

bool HasAlignedRows(const Tensor& tensor, std::int64_t bytes) {
  if (reinterpret_cast<std::intptr_t>(tensor.data()) % bytes != 0) return false;
  const auto element_size = static_cast<std::int64_t>(tensor.element_size());
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    if (tensor.shape()[dim] == 1) continue;
    const Tensor::Stride stride = tensor.strides()[dim];
    if (dim + 1 == tensor.ndim() ? stride != 1 : stride * element_size % bytes != 0) return false;
  }
  return true;
}

}  // namespace infini::ops
