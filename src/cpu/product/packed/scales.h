// The scales of a tile, in one form for every layout: a weight is `scale * value + offset`, where
// its value is what the layout's decoder makes of its code.

#pragma once

#include <cstdint>

#include "cpu/product/packed/decoders.h"
#include "primitives/product/formats/layouts.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// For each of the decoder's groups, and each row.
struct alignas(64) TileScales {
  static constexpr int kMaxGroups = 8;

  float scales[kMaxGroups][kTileRows];
  float offsets[kMaxGroups][kTileRows];
};

struct ScaleAndOffset {
  Vector scale;
  Vector offset;
};

// `kLanes` rows of a tile.
struct TileRows {
  const std::uint8_t* matrix;
  TilePlace corner;  // Of the tile.
  int first;

  template <typename T>
  INFINI_OPS_SIMD_INLINE Vector Of(const RowValues<T>& of_rows) const {
    if constexpr (sizeof(T) == 1) {
      return ToFloats(LoadBytes(of_rows.values + first));
    } else {
      return Load(of_rows.values + first);
    }
  }

  INFINI_OPS_SIMD_INLINE Vector RowScales() const {
    const auto* const all = reinterpret_cast<const float*>(matrix + corner.format.TrailerOffset());
    return Load(all + corner.row + first);
  }
};

INFINI_OPS_SIMD_INLINE ScaleAndOffset AroundZeroPoint(Vector scale, float zero_point) {
  return {scale, scale * -zero_point};
}

template <int kBits>
INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const IntegerTile<kBits>& tile, const TileRows& rows,
                                               int group) {
  const PackedFormat& format = rows.corner.format;
  const int slot = format.scale_slots == kRunsPerTile
                       ? group
                       : TilePlace{format, 0, rows.corner.column + group * kRunColumns}.Slot();
  const std::uint16_t* const bits = tile.scales()[slot].values + rows.first;
  const Vector scale = format.scale_dtype == DataType::kFloat16
                           ? Load(reinterpret_cast<const Half*>(bits))
                           : Load(reinterpret_cast<const BFloat16*>(bits));
  if (!format.has_zero_points) return AroundZeroPoint(scale, 1 << (kBits - 1));
  return {scale, -scale * rows.Of(tile.zero_points(format.scale_slots)[slot])};
}

template <int kBits>
INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const AffineTile<kBits>& tile, const TileRows& rows,
                                               int group) {
  return {rows.Of(tile.scales[group]), rows.Of(tile.offsets[group])};
}

template <int kBits>
INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const KQuantTile<kBits>& tile, const TileRows& rows,
                                               int group) {
  return {rows.Of(tile.scale) * rows.Of(tile.multipliers[group]),
          -rows.Of(tile.min_scale) * rows.Of(tile.mins[group])};
}

INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const Q6KTile& tile, const TileRows& rows,
                                               int group) {
  return AroundZeroPoint(rows.Of(tile.scale) * rows.Of(tile.multipliers[group]), 32);
}

INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const Iq4NlTile& tile, const TileRows& rows,
                                               int group) {
  return AroundZeroPoint(rows.Of(tile.scales[group]), NonLinearCodes::kZeroPoint);
}

INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const Iq4XsTile& tile, const TileRows& rows,
                                               int group) {
  return AroundZeroPoint(rows.Of(tile.scale) * rows.Of(tile.multipliers[group]),
                         NonLinearCodes::kZeroPoint);
}

INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const MxFp4Tile& tile, const TileRows& rows,
                                               int group) {
  const auto power = BitCast<Vector>(LoadBytes(tile.exponents[group].values + rows.first) << 23);
  return AroundZeroPoint(Max(power, Broadcast(0x1p-127F)) * 0.5F, Fp4Codes<32>::kZeroPoint);
}

INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const NvFp4Tile& tile, const TileRows& rows,
                                               int group) {
  const auto* const bytes = reinterpret_cast<const std::uint8_t*>(tile.scales[group].values);
  const Vector scale = Fp8InTopByte(LoadBytes(bytes + rows.first) << 24);
  return AroundZeroPoint(scale * 0.5F * rows.RowScales(), Fp4Codes<16>::kZeroPoint);
}

INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const Fp8Tile& /*tile*/, const TileRows& rows,
                                               int /*group*/) {
  return {rows.RowScales(), Vector{}};
}

INFINI_OPS_SIMD_INLINE ScaleAndOffset ScalesOf(const Fp8BlockTile& tile, const TileRows& rows,
                                               int /*group*/) {
  return {rows.Of(tile.scale), Vector{}};
}

// Called through a pointer, so that the layouts which have the same decoder share their loops.
using ScaleReader = void (*)(const std::uint8_t* matrix, const TilePlace& corner, const void* tile,
                             TileScales& out);

template <typename Tile, bool kIsGguf>
void ReadScales(const std::uint8_t* matrix, const TilePlace& place, const void* tile,
                TileScales& __restrict out) {
  // All that `ScalesOf` asks about GGUF's integer tiles, as constants.
  static constexpr PackedFormat kGguf{.scale_slots = kRunsPerTile};
  const TilePlace corner{kIsGguf ? kGguf : place.format, place.row, place.column};
  for (int row = 0; row < kTileRows; row += kLanes) {
#pragma GCC unroll 8
    for (int group = 0; group < kTileColumns / DecoderFor<Tile>::kGroupColumns; ++group) {
      const auto [scale, offset] =
          ScalesOf(*static_cast<const Tile*>(tile), {matrix, corner, row}, group);
      Store(&out.scales[group][row], scale);
      Store(&out.offsets[group][row], offset);
    }
  }
}

template <typename Tile>
ScaleReader ScaleReaderFor(TypeTag<Tile> /*tile*/, const PackedFormat& /*format*/) {
  return ReadScales<Tile, false>;
}

template <int kBits>
ScaleReader ScaleReaderFor(TypeTag<IntegerTile<kBits>> /*tile*/, const PackedFormat& format) {
  return format.is_gguf ? ReadScales<IntegerTile<kBits>, true>
                        : ReadScales<IntegerTile<kBits>, false>;
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
