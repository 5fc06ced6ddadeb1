#pragma once

#include <cstddef>
#include <string>
#include <type_traits>
#include <utility>

#include "infini/ops/data_type.h"
#include "infini/ops/device.h"
#include "infini/ops/dimensions.h"

namespace infini::ops {

class Tensor;

namespace detail {

template <typename T, typename = void>
inline constexpr bool kIsTensorLike = false;

template <typename T>
inline constexpr bool kIsTensorLike<
    T, std::void_t<decltype(std::declval<T&>().data()), decltype(std::declval<T&>().shape()),
                   decltype(std::declval<T&>().strides()), decltype(std::declval<T&>().dtype()),
                   decltype(std::declval<T&>().device())>> = true;

[[noreturn]] void FailOnDimension(const Tensor& tensor, std::ptrdiff_t dim);
[[noreturn]] void FailOnStrideCount(const Tensor& tensor);

}  // namespace detail

/// A strided view of memory that someone else owns. Copying it copies no elements.
class Tensor {
 public:
  using Size = std::size_t;
  using Stride = std::ptrdiff_t;  ///< In elements; it may be zero or negative.
  using Index = std::ptrdiff_t;   ///< A dimension; a negative one counts from the last.
  using Shape = Dimensions<Size>;
  using Strides = Dimensions<Stride>;

  /// Where the first element is. A pointer to const makes a view that is refused as an output.
  struct Address {
    Address(std::nullptr_t) {}
    Address(void* data) : pointer(data) {}
    Address(const void* data) : pointer(const_cast<void*>(data)), read_only(true) {}

    void* pointer = nullptr;
    bool read_only = false;
  };

  Tensor(Address data, const Shape& shape, DataType dtype, Device device, const Strides& strides)
      : data_(data), dtype_(dtype), device_(device), shape_(shape), strides_(strides) {
    if (strides.size() != shape.size()) detail::FailOnStrideCount(*this);
  }

  Tensor(Address data, const Shape& shape, DataType dtype = DataType::kFloat32, Device device = {})
      : Tensor(data, shape, dtype, device, ContiguousStrides(shape)) {}

  Tensor(Address data, const Shape& shape, Device device)
      : Tensor(data, shape, DataType::kFloat32, device) {}

  /// Views any object that has `data()`, `shape()`, `strides()`, `dtype()` and `device()`.
  template <typename T, typename = std::enable_if_t<std::conjunction_v<
                            std::negation<std::is_same<std::decay_t<T>, Tensor>>,
                            std::bool_constant<detail::kIsTensorLike<std::remove_reference_t<T>>>>>>
  Tensor(T&& owner)  // NOLINT(bugprone-forwarding-reference-overload)
      : Tensor(owner.data(), owner.shape(), owner.dtype(), owner.device(), owner.strides()) {}

  void* data() const { return data_.pointer; }
  Address address() const { return data_; }
  const Shape& shape() const { return shape_; }
  const Strides& strides() const { return strides_; }
  DataType dtype() const { return dtype_; }
  Device device() const { return device_; }

  Size ndim() const { return shape_.size(); }
  Size size(Index dim) const { return shape_[Wrap(dim)]; }
  Stride stride(Index dim) const { return strides_[Wrap(dim)]; }
  Size element_size() const { return kDataTypeToSize.at(dtype_); }

  Size numel() const {
    Size count = 1;
    for (const Size size : shape_) count *= size;
    return count;
  }

  /// Whether the elements lie in row-major order with no gaps.
  bool IsContiguous() const {
    Size expected = 1;
    for (Size dim = ndim(); dim-- > 0;) {
      if (shape_[dim] != 1 && strides_[dim] != static_cast<Stride>(expected)) return numel() == 0;
      expected *= shape_[dim];
    }
    return true;
  }

  /// Whether a dimension longer than 1 has stride 0.
  bool HasBroadcastDim() const {
    for (Size dim = 0; dim < ndim(); ++dim) {
      if (shape_[dim] > 1 && strides_[dim] == 0) return true;
    }
    return false;
  }

  std::string ToString() const;

  static Strides ContiguousStrides(const Shape& shape) {
    Strides strides(shape.size());
    Size stride = 1;
    for (Size dim = shape.size(); dim-- > 0;) {
      strides[dim] = static_cast<Stride>(stride);
      stride *= shape[dim] == 0 ? 1 : shape[dim];
    }
    return strides;
  }

 private:
  Size Wrap(Index dim) const {
    const Size wrapped = static_cast<Size>(dim) + (dim < 0 ? ndim() : 0);
    if (wrapped >= ndim()) detail::FailOnDimension(*this, dim);
    return wrapped;
  }

  Address data_;
  DataType dtype_;
  Device device_;
  Shape shape_;
  Strides strides_;
};

}  // namespace infini::ops
