#pragma once

// The types of GGUF files. A row is a run of blocks, and each type says what its block's bytes are.

#include <cstdint>

#include "primitives/product/formats/checkpoint.h"

namespace infini::ops::gguf {

// The bytes of one block, which need no alignment.
struct Block {
  const std::uint8_t* bytes;
  int64_t stride;

  INFINI_OPS_HOST_DEVICE int operator[](unsigned offset) const { return bytes[offset * stride]; }

  INFINI_OPS_HOST_DEVICE Half HalfAt(unsigned offset) const {
    return {static_cast<std::uint16_t>((*this)[offset] | (*this)[offset + 1] << 8)};
  }

  INFINI_OPS_HOST_DEVICE int Bits(unsigned offset, unsigned first, unsigned count) const {
    return (*this)[offset] >> first & ((1 << count) - 1);
  }

  // `Bits` of four adjacent bytes, each in a byte of the result.
  INFINI_OPS_HOST_DEVICE std::uint32_t Quad(unsigned offset, unsigned first, unsigned count) const {
    const auto byte = [&](unsigned i) { return std::uint32_t{bytes[(offset + i) * stride]}; };
    const std::uint32_t word = byte(0) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24;
    return word >> first & EachByte((1U << count) - 1);
  }

  // From `offset` on, each `width` bytes hold `width` elements in their low nibbles, and then as
  // many in their high ones.
  INFINI_OPS_HOST_DEVICE std::uint32_t Nibbles(unsigned offset, unsigned element,
                                               unsigned width) const {
    return Quad(offset + element / (2 * width) * width + element % width, element / width % 2 * 4,
                4);
  }

  // Of the 32 codes at `offset`. Their fifth bits, if they have any, come first.
  template <int kBits>
  INFINI_OPS_HOST_DEVICE std::uint32_t SmallCodes(unsigned offset, unsigned element) const {
    if (kBits == 4) return Nibbles(offset, element, 16);
    constexpr std::uint32_t kSpread = 0x00204081;  // Times four bits, it puts one in each byte.
    const std::uint32_t fifths = Bits(offset + element / 8, element % 8, 4) * kSpread & EachByte(1);
    return Nibbles(offset + 4, element, 16) | fifths << 4;
  }
};

// The type whose weights a tile holds. A block has `kWeights` weights in `kBytes` bytes. `Codes`
// gives the quad that begins at an element, and `CopyScales` stores that element's scales. Other
// tiles have no bytes.
template <typename Tile>
struct Type {
  static constexpr int kWeights = 1;
  static constexpr int kBytes = 0;
};

// `q4_0`, `q5_0` and `q8_0`.
template <int kBits>
struct Type<IntegerTile<kBits>> {
  static constexpr int kWeights = 32;
  static constexpr int kBytes = 2 + 4 * kBits;

  INFINI_OPS_HOST_DEVICE static std::uint32_t Codes(const Block& block, unsigned element) {
    // Those of `q8_0` are signed.
    return kBits == 8 ? block.Quad(2 + element, 0, 8) ^ EachByte(128)
                      : block.SmallCodes<kBits>(2, element);
  }

  INFINI_OPS_HOST_DEVICE static void CopyScales(const Block& block, unsigned /*element*/,
                                                const TilePlace& place, IntegerTile<kBits>& tile) {
    place.Of(tile.scales()[place.Slot()]) = block.HalfAt(0).bits;
  }
};

// `q4_1` and `q5_1`.
template <int kBits>
struct Type<AffineTile<kBits>> {
  static constexpr int kWeights = 32;
  static constexpr int kBytes = 4 + 4 * kBits;

  INFINI_OPS_HOST_DEVICE static std::uint32_t Codes(const Block& block, unsigned element) {
    return block.SmallCodes<kBits>(4, element);
  }

  INFINI_OPS_HOST_DEVICE static void CopyScales(const Block& block, unsigned /*element*/,
                                                const TilePlace& place, AffineTile<kBits>& tile) {
    place.OfShare(tile.scales) = block.HalfAt(0);
    place.OfShare(tile.offsets) = block.HalfAt(2);
  }
};

// `q4_k` and `q5_k`.
template <int kBits>
struct Type<KQuantTile<kBits>> {
  static constexpr int kWeights = 256;
  static constexpr int kBytes = 16 + 32 * kBits;

  INFINI_OPS_HOST_DEVICE static std::uint32_t Codes(const Block& block, unsigned element) {
    if (kBits == 4) return block.Nibbles(16, element, 32);
    return block.Nibbles(48, element, 32) | block.Quad(16 + element % 32, element / 32, 1) << 4;
  }

  // Multipliers and mins have 6 bits. The last four of each keep their top two in the bytes of the
  // first four.
  INFINI_OPS_HOST_DEVICE static void CopyScales(const Block& block, unsigned element,
                                                const TilePlace& place, KQuantTile<kBits>& tile) {
    const unsigned j = element / 32;
    place.Of(tile.scale) = block.HalfAt(0);
    place.Of(tile.min_scale) = block.HalfAt(2);
    place.OfShare(tile.multipliers) = static_cast<std::uint8_t>(
        j < 4 ? block.Bits(4 + j, 0, 6) : block.Bits(8 + j, 0, 4) | block.Bits(j, 6, 2) << 4);
    place.OfShare(tile.mins) = static_cast<std::uint8_t>(
        j < 4 ? block.Bits(8 + j, 0, 6) : block.Bits(8 + j, 4, 4) | block.Bits(4 + j, 6, 2) << 4);
  }
};

template <>
struct Type<Q6KTile> {
  static constexpr int kWeights = 256;
  static constexpr int kBytes = 210;

  INFINI_OPS_HOST_DEVICE static std::uint32_t Codes(const Block& block, unsigned element) {
    const std::uint32_t high =
        block.Quad(128 + element / 128 * 32 + element % 32, element / 32 % 4 * 2, 2);
    return block.Nibbles(0, element, 64) | high << 4;
  }

  INFINI_OPS_HOST_DEVICE static void CopyScales(const Block& block, unsigned element,
                                                const TilePlace& place, Q6KTile& tile) {
    place.Of(tile.scale) = block.HalfAt(208);
    place.OfShare(tile.multipliers) = static_cast<std::int8_t>(block[192 + element / 16]);
  }
};

template <>
struct Type<Iq4NlTile> {
  static constexpr int kWeights = 32;
  static constexpr int kBytes = 18;

  INFINI_OPS_HOST_DEVICE static std::uint32_t Codes(const Block& block, unsigned element) {
    return block.Nibbles(2, element, 16);
  }

  INFINI_OPS_HOST_DEVICE static void CopyScales(const Block& block, unsigned /*element*/,
                                                const TilePlace& place, Iq4NlTile& tile) {
    place.OfShare(tile.scales) = block.HalfAt(0);
  }
};

template <>
struct Type<Iq4XsTile> {
  static constexpr int kWeights = 256;
  static constexpr int kBytes = 136;

  INFINI_OPS_HOST_DEVICE static std::uint32_t Codes(const Block& block, unsigned element) {
    return block.Nibbles(8, element, 16);
  }

  INFINI_OPS_HOST_DEVICE static void CopyScales(const Block& block, unsigned element,
                                                const TilePlace& place, Iq4XsTile& tile) {
    const unsigned j = element / 32;
    const int biased = block.Bits(4 + j / 2, j % 2 * 4, 4) | block.Bits(2 + j / 4, j % 4 * 2, 2)
                                                                 << 4;
    place.Of(tile.scale) = block.HalfAt(0);
    place.OfShare(tile.multipliers) = static_cast<std::int8_t>(biased - 32);
  }
};

template <>
struct Type<MxFp4Tile> {
  static constexpr int kWeights = 32;
  static constexpr int kBytes = 17;

  INFINI_OPS_HOST_DEVICE static std::uint32_t Codes(const Block& block, unsigned element) {
    return block.Nibbles(1, element, 16);
  }

  INFINI_OPS_HOST_DEVICE static void CopyScales(const Block& block, unsigned /*element*/,
                                                const TilePlace& place, MxFp4Tile& tile) {
    place.OfShare(tile.exponents) = static_cast<std::uint8_t>(block[0]);
  }
};

template <typename BlockTile>
struct Reader : StoredMatrix {
  using Tile = BlockTile;

  INFINI_OPS_HOST_DEVICE void Read(const TilePlace& place, Tile& tile, RunCodes& codes) const {
    using Stored = Type<Tile>;
    const int64_t first_byte = int64_t{place.column / Stored::kWeights} * Stored::kBytes;
    const Block block{stored.weight.At<const std::uint8_t>(expert, place.row, first_byte),
                      stored.weight.column_stride};
    const unsigned first = place.column & (Stored::kWeights - kPackedRun);
    Stored::CopyScales(block, first, place, tile);
    for (unsigned i = 0; i < kPackedRun; i += kQuadColumns) {
      const std::uint32_t quad = Stored::Codes(block, first | i);
      for (int j = 0; j < kQuadColumns; ++j) codes[i + j] = static_cast<int>(quad >> 8 * j & 255);
    }
  }
};

}  // namespace infini::ops::gguf
