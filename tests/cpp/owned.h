#pragma once

#include <vector>

#include "infini/ops/tensor.h"

namespace infini::ops {

// An engine's own tensor type.
struct Owned {
  static constexpr float kUnwritten = -1;

  static Owned Empty(const Tensor::Shape& shape, DataType /*dtype*/, Device /*device*/) {
    return {shape, std::vector<float>(Tensor(nullptr, shape).numel(), kUnwritten)};
  }

  void* data() { return values.data(); }
  const void* data() const { return values.data(); }
  const std::vector<Tensor::Size>& shape() const { return sizes; }
  Tensor::Strides strides() const { return Tensor::ContiguousStrides(sizes); }
  static DataType dtype() { return DataType::kFloat32; }
  static Device device() { return {}; }

  std::vector<Tensor::Size> sizes;
  std::vector<float> values;
};

}  // namespace infini::ops
