#pragma once

// How packed weights are described. A packed `[n, k]` matrix is a tag, its strips of tiles, a
// trailer, and zeros up to `n` times the row size.

#include <cstdint>
#include <string_view>

#include "core/features.h"
#include "core/strided.h"
#include "infini/ops/device.h"
#include "primitives/product/formats/tile.h"

namespace infini::ops {

// One for each tile of `tiles.h`. Formats that differ only in their source or their group size
// share one.
enum class PackedLayout : std::int8_t {
  kInt4,
  kInt5,
  kInt8,
  kAffine4,
  kAffine5,
  kQ4K,
  kQ5K,
  kQ6K,
  kIq4Nl,
  kIq4Xs,
  kMxFp4,
  kNvFp4,
  kFp8,
  kFp8Blocks,
};

template <>
inline constexpr FeatureKind kFeatureKind<PackedLayout> = FeatureKind::kFormat;

// The alignment of a packed matrix.
inline constexpr int kPackedAlignment = 16;
// The room that its tag takes. The tiles then begin on a line of a GPU's cache if the matrix does.
inline constexpr int kHeaderBytes = 128;

// What a string such as `int4_g128_f16_zp` says of an `[n, k]` weight on one platform.
struct PackedFormat {
  PackedLayout layout = PackedLayout::kInt4;
  DataType scale_dtype = DataType::kFloat16;  // Of integer tiles.
  bool has_zero_points = false;
  // The tiles hold the columns sorted by group, and the trailer says which is which.
  bool is_permuted = false;
  bool is_gguf = false;  // Only GGUF has this format. So `q4_0` is not `int4_g32_f16`.
  bool is_for_cpu = false;
  int group_size = 0;   // The adjacent weights of a row that share a scale.
  int scale_slots = 0;  // The groups that an integer tile has room for: 1, 2 or 4.
  int tile_bytes = 0;
  int n = 0;
  int k = 0;
  // A hash of the above, the platform and the library's version. It is 0 only for no format.
  std::uint64_t tag = 0;

  INFINI_OPS_HOST_DEVICE explicit operator bool() const { return tag != 0; }

  // Which of the two orders of `tile.h` the tiles have. Device code is compiled for its own alone.
  INFINI_OPS_HOST_DEVICE bool HasQuads() const {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
    return false;
#else
    return is_for_cpu;
#endif
  }

  INFINI_OPS_HOST_DEVICE bool IsTagOf(const void* matrix) const {
    return *static_cast<const std::uint64_t*>(matrix) == tag;
  }

  INFINI_OPS_HOST_DEVICE int64_t StripBytes() const {
    return int64_t{CeilDiv(k, kTileColumns)} * tile_bytes;
  }

  // In bytes from the tag.
  INFINI_OPS_HOST_DEVICE int64_t TrailerOffset() const {
    return kHeaderBytes + CeilDiv(n, kTileRows) * StripBytes();
  }

  // The column of the weight that the tiles hold at `position`. Any bytes give one in range.
  INFINI_OPS_HOST_DEVICE int ColumnAt(const void* matrix, int position) const {
    if (!is_permuted) return position;
    const auto* const trailer = static_cast<const std::uint8_t*>(matrix) + TrailerOffset();
    const int column = reinterpret_cast<const std::int32_t*>(trailer)[position];
    return column >= 0 && column < k ? column : position;
  }
};

// A row and a column of the tiles of a packed matrix.
struct TilePlace {
  const PackedFormat& format;
  int row;
  int column;

  INFINI_OPS_HOST_DEVICE int TileRow() const { return row & (kTileRows - 1); }
  INFINI_OPS_HOST_DEVICE int TileColumn() const { return column & (kTileColumns - 1); }

  // In bytes from the tag.
  INFINI_OPS_HOST_DEVICE int64_t TileOffset() const {
    return kHeaderBytes + row / kTileRows * format.StripBytes() +
           int64_t{column / kTileColumns} * format.tile_bytes;
  }

  // Of the scales of an integer tile.
  INFINI_OPS_HOST_DEVICE int Slot() const {
    if (format.scale_slots != 2) return TileColumn() * format.scale_slots / kTileColumns;
    return column % format.group_size < TileColumn() ? 1 : 0;
  }

  // Its own among a tile's values, which are one for each row or for each equal share of a row.
  template <typename Values>
  INFINI_OPS_HOST_DEVICE auto& Of(Values& of_rows) const {
    return of_rows.values[format.HasQuads() ? TileRow() : TileRow() % 8 * 2 + TileRow() / 8];
  }
  template <typename Values, int kShares>
  INFINI_OPS_HOST_DEVICE auto& OfShare(Values (&values)[kShares]) const {
    return Of(values[TileColumn() / (kTileColumns / kShares)]);
  }

  // The codes of the run that begins here, at a multiple of its length: 4, 8 or 16. `codes` must
  // be zeros.
  template <typename Codes, int kCount>
  INFINI_OPS_HOST_DEVICE void ReadRun(const Codes& tile, int (&codes)[kCount]) const {
    const int first = TileColumn() & -kCount;
    if (!format.HasQuads()) return tile.Read(TileRow(), first, codes);
    for (int i = 0; i < kCount; i += kQuadColumns) {
      const std::uint32_t quad = tile.ReadQuad(TileRow(), (first + i) / kQuadColumns);
      for (int j = 0; j < kQuadColumns; ++j) codes[i + j] = static_cast<int>(quad >> 8 * j & 255);
    }
  }

  template <typename Codes, int kCount>
  INFINI_OPS_HOST_DEVICE void WriteRun(Codes& tile, const int (&codes)[kCount]) const {
    const int first = TileColumn() & -kCount;
    if (!format.HasQuads()) return tile.Write(TileRow(), first, codes);
    for (int i = 0; i < kCount; i += kQuadColumns) {
      std::uint32_t quad = 0;
      for (int j = 0; j < kQuadColumns; ++j) quad |= (codes[i + j] & 255U) << 8 * j;
      tile.WriteQuad(TileRow(), (first + i) / kQuadColumns, quad);
    }
  }
};

// Checks an operator's `format` and the sizes of its weight.
PackedFormat FormatNamed(std::string_view format, std::int64_t n, std::int64_t k,
                         Device::Type platform);

// The last dimension of a packed tensor.
std::int64_t RowSizeOf(const PackedFormat& format);

}  // namespace infini::ops
