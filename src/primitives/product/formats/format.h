#pragma once

// How packed weights are described. A packed `[n, k]` matrix is a tag, the bytes of its format's
// layout, and zeros up to `n` times the row size.

#include <cstdint>
#include <string_view>

#include "core/features.h"
#include "infini/ops/device.h"
#include "primitives/product/matrix_view.h"

namespace infini::ops {

// One for each layout. Formats that differ only in their source or their group size share one.
enum class PackedLayout : std::int8_t { kInt4 };

template <>
inline constexpr FeatureKind kFeatureKind<PackedLayout> = FeatureKind::kFormat;

// The alignment of a packed matrix, and the room that its tag takes.
inline constexpr int kPackedAlignment = 16;

// What a string such as `int4_g128_f16_zp` says of an `[n, k]` weight on one platform.
struct PackedFormat {
  PackedLayout layout = PackedLayout::kInt4;
  DataType scale_dtype = DataType::kFloat16;
  bool has_zero_points = false;
  int group_size = 0;  // The adjacent weights of a row that share a scale.
  int n = 0;
  int k = 0;
  // A hash of the above, the platform and the library's version. It is 0 only for no format.
  std::uint64_t tag = 0;

  INFINI_OPS_HOST_DEVICE explicit operator bool() const { return tag != 0; }

  INFINI_OPS_HOST_DEVICE bool IsTagOf(const void* matrix) const {
    return *static_cast<const std::uint64_t*>(matrix) == tag;
  }
};

// Checks an operator's `format` and the sizes of its weight.
PackedFormat FormatNamed(std::string_view format, std::int64_t n, std::int64_t k,
                         Device::Type platform);

// The last dimension of a packed tensor.
std::int64_t RowSizeOf(const PackedFormat& format);

// The tensors of a quantized weight, as a checkpoint stores them. A group is an expert.
struct Checkpoint {
  enum class Source : std::int8_t { kPlain, kGptq, kGptqV2, kAwq };

  Source source = Source::kPlain;
  MatrixView codes;
  MatrixView scales;
  MatrixView zero_points;
};

}  // namespace infini::ops
