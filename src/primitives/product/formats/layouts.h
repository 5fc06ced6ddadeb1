#pragma once

// Every layout of packed weights. Each is a class with `kBlock`, `Bytes`, `Pack` and `Decode`, for
// the host and the device. The general kernels reach them only through `VisitLayout`, so a layout
// that is named here is right on every CPU level and CUDA-like GPU.

#include "primitives/product/formats/format.h"
#include "primitives/product/formats/int4.h"

namespace infini::ops {

inline constexpr Features kVisitedLayouts(PackedLayout::kInt4);

template <typename Visit>
INFINI_OPS_HOST_DEVICE void VisitLayout(const PackedFormat& format, const Visit& visit) {
  switch (format.layout) {
    case PackedLayout::kInt4:
      return visit(Int4Layout(format));
  }
}

// The exact weights of `row` from `column` on, which is a multiple of `kCount`: 4, 8 or 16.
template <int kCount>
INFINI_OPS_HOST_DEVICE void DecodeWeights(const PackedFormat& format, const void* matrix,
                                          int64_t row, int64_t column, float (&weights)[kCount]) {
  VisitLayout(format, [&](const auto& layout) {
    layout.Decode(static_cast<const std::uint8_t*>(matrix), static_cast<int>(row),
                  static_cast<int>(column), weights);
  });
}

}  // namespace infini::ops
