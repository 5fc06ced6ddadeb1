#pragma once

// What the tile of each layout means. The general kernels read packed weights only through
// `DecodeWeights`, so a layout that is named here is right on every CPU level and CUDA-like GPU.

#include <cstdint>
#include <type_traits>

#include "primitives/product/formats/format.h"
#include "primitives/product/formats/tiles.h"

namespace infini::ops {

inline constexpr Features kVisitedLayouts(PackedLayout::kInt4, PackedLayout::kInt5,
                                          PackedLayout::kInt8, PackedLayout::kAffine4,
                                          PackedLayout::kAffine5, PackedLayout::kQ4K,
                                          PackedLayout::kQ5K, PackedLayout::kQ6K,
                                          PackedLayout::kIq4Nl, PackedLayout::kIq4Xs,
                                          PackedLayout::kMxFp4, PackedLayout::kNvFp4,
                                          PackedLayout::kFp8, PackedLayout::kFp8Blocks);

template <typename T>
struct TypeTag {
  using Type = T;
};
template <typename Tag>
using TypeOf = typename Tag::Type;

// Gives what `visit` makes of the `TypeTag` of the layout's tile.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Visit>
INFINI_OPS_HOST_DEVICE auto VisitTile(PackedLayout layout, const Visit& visit) {
  // clang-format off
  switch (layout) {
    case PackedLayout::kInt4: break;
    case PackedLayout::kInt5: return visit(TypeTag<IntegerTile<5>>());
    case PackedLayout::kInt8: return visit(TypeTag<IntegerTile<8>>());
    case PackedLayout::kAffine4: return visit(TypeTag<AffineTile<4>>());
    case PackedLayout::kAffine5: return visit(TypeTag<AffineTile<5>>());
    case PackedLayout::kQ4K: return visit(TypeTag<KQuantTile<4>>());
    case PackedLayout::kQ5K: return visit(TypeTag<KQuantTile<5>>());
    case PackedLayout::kQ6K: return visit(TypeTag<Q6KTile>());
    case PackedLayout::kIq4Nl: return visit(TypeTag<Iq4NlTile>());
    case PackedLayout::kIq4Xs: return visit(TypeTag<Iq4XsTile>());
    case PackedLayout::kMxFp4: return visit(TypeTag<MxFp4Tile>());
    case PackedLayout::kNvFp4: return visit(TypeTag<NvFp4Tile>());
    case PackedLayout::kFp8: return visit(TypeTag<Fp8Tile>());
    case PackedLayout::kFp8Blocks: return visit(TypeTag<Fp8BlockTile>());
  }
  // clang-format on
  return visit(TypeTag<IntegerTile<4>>());
}

// Whether the trailer holds a further fp32 scale for each row.
template <typename Tile>
inline constexpr bool kHasRowScales =
    std::is_same_v<Tile, NvFp4Tile> || std::is_same_v<Tile, Fp8Tile>;

inline bool HasRowScales(PackedLayout layout) {
  return VisitTile(layout, [](auto tile) { return kHasRowScales<TypeOf<decltype(tile)>>; });
}

INFINI_OPS_HOST_DEVICE float NonLinearValue(int code) {
  const std::uint64_t values = code < 8 ? kNonLinearLow : kNonLinearHigh;
  return static_cast<std::int8_t>(values >> (code & 7) * 8);
}

INFINI_OPS_HOST_DEVICE float Fp4Value(int code) {
  constexpr std::uint32_t kHalves = 0xc8643210;  // Twice each magnitude, a digit each.
  const auto magnitude = static_cast<float>(static_cast<int>(kHalves >> (code & 7) * 4 & 15));
  return magnitude * (code < 8 ? 0.5F : -0.5F);
}

INFINI_OPS_HOST_DEVICE float Fp8Value(int code) {
  return ToFloat(Float8E4M3{static_cast<std::uint8_t>(code)});
}

// `2^(exponent - 127)`, or NaN for 255.
INFINI_OPS_HOST_DEVICE float E8M0Value(std::uint8_t exponent) {
  const bool is_special = exponent == 0 || exponent == 255;
  return BitCast<float>(std::uint32_t{exponent} << 23 | (is_special ? 1U << 22 : 0));
}

// Each `DecoderOf` gives the function from a code to its weight, for the 16 columns around a place.
// Only its last operation can round.

template <int kBits>
INFINI_OPS_HOST_DEVICE auto DecoderOf(const IntegerTile<kBits>& tile, const TilePlace& place) {
  const PackedFormat& format = place.format;
  const int slot = place.Slot();
  const std::uint16_t bits = place.Of(tile.scales()[slot]);
  const float scale =
      format.scale_dtype == DataType::kFloat16 ? ToFloat(Half{bits}) : ToFloat(BFloat16{bits});
  const int zero_point = format.has_zero_points
                             ? place.Of(tile.zero_points(format.scale_slots)[slot])
                             : 1 << (kBits - 1);
  return [=](int code) { return static_cast<float>(code - zero_point) * scale; };
}

template <int kBits>
INFINI_OPS_HOST_DEVICE auto DecoderOf(const AffineTile<kBits>& tile, const TilePlace& place) {
  const float scale = ToFloat(place.OfShare(tile.scales));
  const float offset = ToFloat(place.OfShare(tile.offsets));
  return [=](int code) { return scale * static_cast<float>(code) + offset; };
}

template <int kBits>
INFINI_OPS_HOST_DEVICE auto DecoderOf(const KQuantTile<kBits>& tile, const TilePlace& place) {
  const float scale = ToFloat(place.Of(tile.scale)) * place.OfShare(tile.multipliers);
  const float least = ToFloat(place.Of(tile.min_scale)) * place.OfShare(tile.mins);
  return [=](int code) { return scale * static_cast<float>(code) - least; };
}

INFINI_OPS_HOST_DEVICE auto DecoderOf(const Q6KTile& tile, const TilePlace& place) {
  const float scale =
      ToFloat(place.Of(tile.scale)) * static_cast<float>(place.OfShare(tile.multipliers));
  return [=](int code) { return scale * static_cast<float>(code - 32); };
}

INFINI_OPS_HOST_DEVICE auto DecoderOf(const Iq4NlTile& tile, const TilePlace& place) {
  const float scale = ToFloat(place.OfShare(tile.scales));
  return [=](int code) { return scale * NonLinearValue(code); };
}

INFINI_OPS_HOST_DEVICE auto DecoderOf(const Iq4XsTile& tile, const TilePlace& place) {
  const float scale =
      ToFloat(place.Of(tile.scale)) * static_cast<float>(place.OfShare(tile.multipliers));
  return [=](int code) { return scale * NonLinearValue(code); };
}

INFINI_OPS_HOST_DEVICE auto DecoderOf(const MxFp4Tile& tile, const TilePlace& place) {
  const float scale = E8M0Value(place.OfShare(tile.exponents));
  return [=](int code) { return scale * Fp4Value(code); };
}

INFINI_OPS_HOST_DEVICE auto DecoderOf(const NvFp4Tile& tile, const TilePlace& place) {
  const float scale = ToFloat(place.OfShare(tile.scales));
  return [=](int code) { return scale * Fp4Value(code); };
}

INFINI_OPS_HOST_DEVICE auto DecoderOf(const Fp8Tile& /*tile*/, const TilePlace& /*place*/) {
  return [](int code) { return Fp8Value(code); };
}

INFINI_OPS_HOST_DEVICE auto DecoderOf(const Fp8BlockTile& tile, const TilePlace& place) {
  const float scale = place.Of(tile.scale);
  return [=](int code) { return scale * Fp8Value(code); };
}

// The weights that a row's tiles hold from a place on, rounded to fp32. Its column is below `k` and
// a multiple of `kCount`: 4, 8 or 16. Those past `k` are 0 times their scale.
template <typename Tile, int kCount>
INFINI_OPS_HOST_DEVICE void DecodeRun(const void* matrix, const TilePlace& place,
                                      float (&weights)[kCount]) {
  const auto* const bytes = static_cast<const std::uint8_t*>(matrix);
  const Tile& tile = *reinterpret_cast<const Tile*>(bytes + place.TileOffset());
  int codes[kCount] = {};
  place.ReadRun(tile.codes, codes);
  const auto decode = DecoderOf(tile, place);
  float row_scale = 1;
  if constexpr (kHasRowScales<Tile>) {
    row_scale = reinterpret_cast<const float*>(bytes + place.format.TrailerOffset())[place.row];
  }
  for (int i = 0; i < kCount; ++i) weights[i] = decode(codes[i]) * row_scale;
}

// The same for any layout.
template <int kCount>
INFINI_OPS_HOST_DEVICE void DecodeWeights(const PackedFormat& format, const void* matrix,
                                          int64_t row, int64_t column, float (&weights)[kCount]) {
  const TilePlace place{format, static_cast<int>(row), static_cast<int>(column)};
  VisitTile(format.layout,
            [&](auto tile) { DecodeRun<TypeOf<decltype(tile)>>(matrix, place, weights); });
}

}  // namespace infini::ops
