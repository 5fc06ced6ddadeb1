#pragma once

#include <cstdint>

#include "core/float_formats.h"
#include "infini/ops/tensor.h"

namespace infini::ops {

// The address and strides of a tensor of known rank, small enough for a kernel to take by value.
template <typename T, int kRank>
struct RankedView {
  RankedView() = default;
  explicit RankedView(const Tensor& tensor) : data(static_cast<T*>(tensor.data())) {
    for (int dim = 0; dim < kRank; ++dim) strides[dim] = tensor.stride(dim);
  }

  // Indices left out at the back are 0.
  template <typename... Indices>
  INFINI_OPS_HOST_DEVICE std::int64_t Offset(Indices... indices) const {
    static_assert(sizeof...(Indices) <= kRank);
    std::int64_t offset = 0;
    int dim = 0;
    ((offset += indices * strides[dim++]), ...);
    return offset;
  }

  template <typename... Indices>
  INFINI_OPS_HOST_DEVICE T* At(Indices... indices) const {
    return data + Offset(indices...);
  }

  T* data = nullptr;
  std::int64_t strides[kRank] = {};
};

// The same for indices, whose dtype is known only at run time.
template <int kRank>
struct IndexView {
  explicit IndexView(const Tensor& tensor) : view(tensor), dtype(tensor.dtype()) {}

  template <typename... Indices>
  INFINI_OPS_HOST_DEVICE std::int64_t operator()(Indices... indices) const {
    return LoadIndex(view.data, dtype, view.Offset(indices...));
  }

  template <typename... Indices>
  INFINI_OPS_HOST_DEVICE const void* AddressOf(Indices... indices) const {
    const std::int64_t bytes = dtype == DataType::kInt64 ? 8 : 4;
    return static_cast<const char*>(view.data) + view.Offset(indices...) * bytes;
  }

  RankedView<const void, kRank> view;
  DataType dtype;
};

}  // namespace infini::ops
