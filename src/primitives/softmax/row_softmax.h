#pragma once

// The primitive that every softmax lowers to: `softmax(input * scale)` along the last dimension.

#include <cfloat>
#include <cstdint>
#include <string_view>

#include "core/features.h"
#include "core/strided.h"

namespace infini::ops {

struct RowSoftmax {
  static constexpr std::string_view kName = "row_softmax";

  enum class Feature { kScale, kCausal };

  struct Args {
    // How many leading columns of a row take part. The others are never read, and become 0.
    INFINI_OPS_HOST_DEVICE std::int64_t VisibleColumns(std::int64_t row) const {
      return queries == 1 ? width : width - queries + 1 + row % queries;
    }

    // Kernels compute `exp((x * sign - max) * factor)`, where no product can overflow. The factor
    // is positive and finite, also times log2(e), so -inf stays -inf and 0 stays 0.
    float Sign() const { return static_cast<float>((scale > 0 ? 1 : 0) - (scale < 0 ? 1 : 0)); }
    float Factor() const {
      const double size = scale < 0 ? -scale : scale;
      if (size < FLT_MIN) return FLT_MIN;
      return size < FLT_MAX / 2 ? static_cast<float>(size) : FLT_MAX / 2;
    }

    // Whether kernels should take neighbouring rows side by side, as along an outer dimension. It
    // does not look at the rows, whose number must not choose the order of a sum.
    INFINI_OPS_HOST_DEVICE bool HasScatteredColumns() const {
      return input_stride >= 8 && out_stride >= 8 && width <= 4096;
    }

    const void* input;
    void* out;  // May be `input`.
    DataType dtype;
    std::int64_t width;
    std::int64_t input_stride;  // Between the columns of a row.
    std::int64_t out_stride;
    double scale;
    std::int64_t queries;  // Rows in one causal square; 1 hides nothing.
    StridedSpace<2> rows;  // Of `input` and `out`. There is at least one element.
  };
};

inline Features FeaturesOf(const RowSoftmax::Args& args) {
  return Features(args.dtype)
      .AddIf(args.scale != 1, RowSoftmax::Feature::kScale)
      .AddIf(args.queries != 1, RowSoftmax::Feature::kCausal);
}

inline constexpr Features kScaleAndCausal(RowSoftmax::Feature::kScale,
                                          RowSoftmax::Feature::kCausal);

}  // namespace infini::ops
