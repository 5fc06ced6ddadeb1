#pragma once

// Which reader fills which tile from which source.

#include "primitives/product/formats/checkpoint.h"
#include "primitives/product/formats/gguf.h"
#include "primitives/product/formats/quantizers.h"

namespace infini::ops {
namespace reader_detail {

using Source = Checkpoint::Source;

// GGUF is the only source of most tiles.
template <typename Tile, typename Visit>
void VisitReader(TypeTag<Tile> /*tile*/, const PackedFormat& format, Source source,
                 const Visit& visit) {
  if constexpr (std::is_same_v<Tile, IntegerTile<4>> || std::is_same_v<Tile, IntegerTile<8>>) {
    constexpr int kBits = std::is_same_v<Tile, IntegerTile<4>> ? 4 : 8;
    if (source == Source::kGguf) return visit(TypeTag<gguf::Reader<Tile>>());
    if (source != Source::kFloats) return visit(TypeTag<IntegerReader<kBits>>());
    if (format.is_gguf) return visit(TypeTag<GgufQuantizer<kBits>>());
    visit(TypeTag<IntegerQuantizer<kBits>>());
  } else if constexpr (std::is_same_v<Tile, Fp8Tile> || std::is_same_v<Tile, Fp8BlockTile>) {
    if (source == Source::kFloats) return visit(TypeTag<Fp8Quantizer<Tile>>());
    visit(TypeTag<Fp8Reader<Tile>>());
  } else if constexpr (std::is_same_v<Tile, MxFp4Tile>) {
    if (source == Source::kGguf) return visit(TypeTag<gguf::Reader<Tile>>());
    visit(TypeTag<Fp4Reader<Tile>>());
  } else if constexpr (std::is_same_v<Tile, NvFp4Tile>) {
    visit(TypeTag<Fp4Reader<Tile>>());
  } else {
    visit(TypeTag<gguf::Reader<Tile>>());
  }
}

}  // namespace reader_detail

// Calls `visit` with the `TypeTag` of the reader. The format must have that source.
template <typename Visit>
void VisitReader(const PackedFormat& format, Checkpoint::Source source, const Visit& visit) {
  VisitTile(format.layout,
            [&](auto tile) { reader_detail::VisitReader(tile, format, source, visit); });
}

}  // namespace infini::ops
