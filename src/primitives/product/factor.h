#pragma once

// The two inputs of a product, and how a general kernel reads one whatever its format.

#include <cstdint>

#include "primitives/product/formats/layouts.h"
#include "primitives/product/matrix_view.h"

namespace infini::ops {

// The fp32 scales of an 8-bit factor. A line is a row of `a` or a column of `b`, and the depth runs
// along it. A stride of 0 repeats a scale.
struct FactorScales {
  // The depths that share a scale, and the lines too if `has_line_blocks`.
  static constexpr int kBlock = 128;

  const float* data = nullptr;
  int64_t group_stride = 0;
  int64_t line_stride = 0;
  int64_t depth_stride = 0;
  bool has_line_blocks = false;

  INFINI_OPS_HOST_DEVICE const float* AddressOf(int64_t group, int64_t line,
                                                int64_t depth = 0) const {
    const int64_t line_index = has_line_blocks ? line / kBlock : line;
    return data + group * group_stride + line_index * line_stride + depth / kBlock * depth_stride;
  }

  INFINI_OPS_HOST_DEVICE float At(int64_t group, int64_t line, int64_t depth = 0) const {
    return *AddressOf(group, line, depth);
  }
};

// `a` or `b`. Packed weights are uint8, and have only a `group_stride`.
struct ProductFactor : MatrixView {
  DataType dtype = DataType::kFloat32;
  FactorScales scales;  // Given exactly for int8 and fp8.
  PackedFormat format;  // Only `b` may be packed.

  // Whether a general kernel reads it through `FactorLines::Decode`.
  INFINI_OPS_HOST_DEVICE bool IsEncoded() const { return format || dtype == DataType::kFloat8E4M3; }
};

// A factor as its lines, so that one piece of code reads both `a` and `b`.
struct FactorLines {
  const ProductFactor& factor;
  int64_t line_stride;
  int64_t depth_stride;
  int64_t depth;  // Of each line: `k`.

  INFINI_OPS_HOST_DEVICE int64_t Offset(int64_t group, int64_t line, int64_t at) const {
    return group * factor.group_stride + line * line_stride + at * depth_stride;
  }

  // The values of a float or encoded factor from depth `first` on, which is a multiple of `kCount`:
  // 4, 8 or 16. Scales are applied, and what lies past the end of the line is 0.
  template <int kCount>
  INFINI_OPS_HOST_DEVICE void Decode(int64_t group, int64_t line, int64_t first,
                                     float (&values)[kCount]) const {
    for (float& value : values) value = 0;
    if (first >= depth) return;
    if (factor.format) return DecodePacked(group, line, first, values);
    const bool is_fp8 = factor.dtype == DataType::kFloat8E4M3;
    const float scale = is_fp8 ? factor.scales.At(group, line, first) : 1;
    for (int i = 0; i < kCount; ++i) {
      if (first + i >= depth) break;
      const int64_t offset = Offset(group, line, first + i);
      values[i] = is_fp8 ? scale * ToFloat(static_cast<const Float8E4M3*>(factor.data)[offset])
                         : LoadFloat(factor.data, factor.dtype, offset);
    }
  }

 private:
  // Through a call that takes and gives values. Inlined, the addresses of every layout would be
  // kept for the whole sum: 50 more registers on an H100.
  template <int kCount>
  INFINI_OPS_HOST_DEVICE void DecodePacked(int64_t group, int64_t line, int64_t first,
                                           float (&values)[kCount]) const {
    struct Run {
      float weights[kCount];
    };
    const auto decode = [](PackedFormat format, const void* matrix, int64_t row, int64_t column)
        __attribute__((noinline)) {
      Run run;
      DecodeWeights(format, matrix, row, column, run.weights);
      return run;
    };
    const Run run = decode(factor.format, factor.At<const char>(group, 0, 0), line, first);
    for (int i = 0; i < kCount; ++i) values[i] = run.weights[i];
  }
};

}  // namespace infini::ops
