#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/float_formats.h"
#include "infini/ops/tensor.h"

namespace infini::ops {

// One offset, in elements, for each of several tensors.
template <int kTensors>
struct Offsets {
  INFINI_OPS_HOST_DEVICE std::int64_t operator[](int tensor) const { return values[tensor]; }

  std::int64_t values[kTensors];
};

// The positions that several tensors share, in row-major order, with dimensions merged wherever
// every tensor allows it. Contiguous tensors end up with one dimension, which costs no division.
// Kernels take it by value.
template <int kTensors>
struct StridedSpace {
  struct Dimension {
    std::int64_t size;
    std::int64_t strides[kTensors];
  };

  // Over the first `dims` dimensions of the tensors, which must agree in them.
  StridedSpace(std::initializer_list<const Tensor*> tensors, std::size_t dims) {
    const Tensor::Shape& shape = (*tensors.begin())->shape();
    dimensions[0] = {1, {}};
    for (std::size_t dim = dims; dim-- > 0;) {
      Dimension next{static_cast<std::int64_t>(shape[dim]), {}};
      for (int t = 0; t < kTensors; ++t) next.strides[t] = tensors.begin()[t]->strides()[dim];
      AddOuter(next);
    }
  }

  // Over all but the last dimension: one position for each row.
  static StridedSpace Rows(std::initializer_list<const Tensor*> tensors) {
    return {tensors, (*tensors.begin())->ndim() - 1};
  }

  INFINI_OPS_HOST_DEVICE Offsets<kTensors> operator[](std::int64_t position) const {
    Offsets<kTensors> offsets{};
    // Unrolling this rare loop would multiply the code of a 64-bit division.
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int dim = 0; dim + 1 < rank; ++dim) {
      const std::int64_t outer = Divide(position, dimensions[dim].size);
      const std::int64_t index = position - outer * dimensions[dim].size;
      for (int t = 0; t < kTensors; ++t) offsets.values[t] += index * dimensions[dim].strides[t];
      position = outer;
    }
    for (int t = 0; t < kTensors; ++t) offsets.values[t] += position * outermost.strides[t];
    return offsets;
  }

  std::int64_t count = 1;
  int rank = 1;
  Dimension outermost{1, {}};      // A copy, which a GPU reads without indexing by `rank`.
  Dimension dimensions[kMaxRank];  // Innermost first.

 private:
  void AddOuter(const Dimension& next) {
    count *= next.size;
    if (next.size == 1) return;
    Dimension& last = dimensions[rank - 1];
    bool continues_last = true;
    for (int t = 0; t < kTensors; ++t) {
      continues_last = continues_last && next.strides[t] == last.strides[t] * last.size;
    }
    if (last.size == 1) {
      last = next;
    } else if (continues_last) {
      last.size *= next.size;
    } else {
      dimensions[rank++] = next;
    }
    outermost = dimensions[rank - 1];
  }

  // Dividing in 32 bits is several times faster, on CPUs and GPUs alike.
  INFINI_OPS_HOST_DEVICE static std::int64_t Divide(std::int64_t a, std::int64_t b) {
    if (((a | b) >> 32) == 0) return static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b);
    return a / b;
  }
};

template <typename T>
INFINI_OPS_HOST_DEVICE constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
INFINI_OPS_HOST_DEVICE constexpr T RoundUp(T a, T multiple) {
  return CeilDiv(a, multiple) * multiple;
}

}  // namespace infini::ops
