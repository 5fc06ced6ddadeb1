#pragma once

#include <cstdint>

#include "core/float_formats.h"

namespace infini::ops {

// A matrix for each group of a product. Strides are in elements, and may be zero or negative.
struct MatrixView {
  void* data = nullptr;
  int64_t group_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  INFINI_OPS_HOST_DEVICE int64_t Offset(int64_t group, int64_t row, int64_t column) const {
    return group * group_stride + row * row_stride + column * column_stride;
  }

  template <typename T>
  INFINI_OPS_HOST_DEVICE T* At(int64_t group, int64_t row, int64_t column) const {
    return static_cast<T*>(data) + group * group_stride + row * row_stride + column * column_stride;
  }
};

// `data` moved on by `elements`.
inline void* Advanced(void* data, int64_t elements, DataType dtype) {
  return static_cast<char*>(data) + elements * static_cast<int64_t>(kDataTypeToSize.at(dtype));
}

}  // namespace infini::ops
