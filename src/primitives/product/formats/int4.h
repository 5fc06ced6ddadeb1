#pragma once

// 4-bit integers: a weight is `(code - zero_point) * scale`. After the tag come the codes `[n, k]`,
// two to a byte with the even column low; then the 16-bit scales `[n, groups]`; then, if the format
// has them, the zero points `[n, groups]`, one to a byte.

#include <cstdint>

#include "core/strided.h"
#include "primitives/product/formats/format.h"
#include "primitives/product/formats/integer_checkpoint.h"

namespace infini::ops {

class Int4Layout {
 public:
  // The adjacent weights that `Pack` writes at once. It divides `k` and the group size.
  static constexpr int kBlock = 32;

  INFINI_OPS_HOST_DEVICE explicit Int4Layout(const PackedFormat& format)
      : format_(format), groups_(CeilDiv(format.k, format.group_size)) {}

  INFINI_OPS_HOST_DEVICE int64_t Bytes() const {
    return ZeroPointOffset(format_.has_zero_points ? format_.n : 0, 0);
  }

  // Writes the block that begins at `column`.
  INFINI_OPS_HOST_DEVICE void Pack(const Checkpoint& checkpoint, int64_t expert, int row,
                                   int column, std::uint8_t* matrix) const {
    const IntegerCheckpoint<4> stored(checkpoint, expert);
    auto* const words = reinterpret_cast<std::uint32_t*>(matrix + CodeOffset(row, column));
    for (int word = 0; word < kBlock / 8; ++word) {
      std::uint32_t codes = 0;
      for (int i = 0; i < 8; ++i) codes |= stored.Code(row, column + 8 * word + i) << (4 * i);
      words[word] = codes;
    }
    if (column % format_.group_size != 0) return;
    const int group = column / format_.group_size;
    *reinterpret_cast<std::uint16_t*>(matrix + ScaleOffset(row, group)) = stored.Scale(row, group);
    if (format_.has_zero_points) {
      matrix[ZeroPointOffset(row, group)] = static_cast<std::uint8_t>(stored.ZeroPoint(row, group));
    }
  }

  // Gives the exact weights from `column` on, which is a multiple of `kCount`.
  template <int kCount>
  INFINI_OPS_HOST_DEVICE void Decode(const std::uint8_t* matrix, int row, int column,
                                     float (&weights)[kCount]) const {
    static_assert(kCount % 4 == 0 && kBlock % kCount == 0);
    const int group = column / format_.group_size;
    const float scale = LoadFloat(matrix + ScaleOffset(row, group), format_.scale_dtype, 0);
    const int zero_point = format_.has_zero_points ? matrix[ZeroPointOffset(row, group)] : 8;
    const auto* fours = reinterpret_cast<const std::uint16_t*>(matrix + CodeOffset(row, column));
    for (int i = 0; i < kCount; ++i) {
      const int code = fours[i / 4] >> (i % 4 * 4) & 15;
      weights[i] = static_cast<float>(code - zero_point) * scale;
    }
  }

 private:
  // In bytes from the tag. Each section begins where row `n` of the one before it would.
  INFINI_OPS_HOST_DEVICE int64_t CodeOffset(int64_t row, int column) const {
    return kPackedAlignment + row * (format_.k / 2) + column / 2;
  }
  INFINI_OPS_HOST_DEVICE int64_t ScaleOffset(int64_t row, int group) const {
    return CodeOffset(format_.n, 0) + 2 * (row * groups_ + group);
  }
  INFINI_OPS_HOST_DEVICE int64_t ZeroPointOffset(int64_t row, int group) const {
    return ScaleOffset(format_.n, 0) + row * groups_ + group;
  }

  const PackedFormat& format_;
  int groups_;
};

}  // namespace infini::ops
