#pragma once

// The unit of packed weights. A tile is 16 rows by 128 columns: their codes, then their scales. A
// strip is the tiles of 16 whole rows, from left to right, and a packed matrix is its tag, its
// strips, and a trailer that only some formats have. What lies past the matrix's edges is zeros.
//
// So a kernel reads a strip as one run of bytes, and finds everything that a tile needs inside it.
//
// Within a tile, a GPU has the codes in the order in which tensor cores take them. The CPU has them
// in quads, the codes of four adjacent columns in the bytes of a word, with the words of the 16
// rows side by side. So a lane of a vector is a row, as byte dot products and AMX want it.

#include <algorithm>
#include <cstdint>

#include "core/float_formats.h"

namespace infini::ops {

inline constexpr int kTileRows = 16;
inline constexpr int kTileColumns = 128;
inline constexpr int kQuadColumns = 4;

// A word with `byte` in each of its bytes.
INFINI_OPS_HOST_DEVICE constexpr std::uint32_t EachByte(std::uint32_t byte) {
  return byte * 0x01010101;
}

// `kBits` (1, 2, 4 or 8) of each code of a tile. For tensor cores, a lane's share of each 64
// columns is `kBits` words, and two neighbouring codes lie 16 bits apart.
template <int kBits>
struct CodePlane {
  // A lane's words are adjacent in vectors of this many, so that it loads up to 16 bytes at once.
  static constexpr int kVectorWords = std::min(kBits, 4);
  static constexpr std::uint32_t kMask = (1U << kBits) - 1;

  // Where word `word` of `lane` is, out of its `2 * kBits`.
  INFINI_OPS_HOST_DEVICE static constexpr int IndexOf(int lane, int word) {
    return (word / kVectorWords * 32 + lane) * kVectorWords + word % kVectorWords;
  }

  INFINI_OPS_HOST_DEVICE static constexpr int LaneOf(int row, int column) {
    return row % 8 * 4 + column % 8 / 2;
  }

  // A lane has 32 pairs of codes. Each four are the registers of one 16 x 16 `mma` fragment.
  INFINI_OPS_HOST_DEVICE static constexpr int PairOf(int row, int column) {
    return column / 8 * 2 + row / 8;
  }

  // Sets these bits, from bit `kFirstBit` on, in the codes of a run: 4, 8 or 16 columns of a row
  // that begin at a multiple of their number.
  template <int kFirstBit = 0, int kCount>
  INFINI_OPS_HOST_DEVICE void Read(int row, int column, int (&codes)[kCount]) const {
    for (int i = 0; i < kCount; i += 2) {
      const int bit = (PairOf(row, column) + PairOf(0, i)) * kBits;
      const std::uint32_t pair =
          words[IndexOf(LaneOf(row, column) + LaneOf(0, i), bit / 16)] >> bit % 16;
      codes[i] |= static_cast<int>(pair & kMask) << kFirstBit;
      codes[i + 1] |= static_cast<int>(pair >> 16 & kMask) << kFirstBit;
    }
  }

  // The reverse, into words that began as zeros. Rows `r` and `r + 8` share their words.
  template <int kFirstBit = 0, int kCount>
  INFINI_OPS_HOST_DEVICE void Write(int row, int column, const int (&codes)[kCount]) {
    for (int i = 0; i < kCount; i += 2) {
      const int bit = (PairOf(row, column) + PairOf(0, i)) * kBits;
      const std::uint32_t pair =
          (codes[i] >> kFirstBit & kMask) | (codes[i + 1] >> kFirstBit & kMask) << 16;
      words[IndexOf(LaneOf(row, column) + LaneOf(0, i), bit / 16)] |= pair << bit % 16;
    }
  }

  // In the CPU's order, a word holds `8 / kBits` successive quads of a row, the first lowest.
  INFINI_OPS_HOST_DEVICE static constexpr int WordOfQuad(int row, unsigned quad) {
    return quad / (8 / kBits) * kTileRows + row;
  }
  INFINI_OPS_HOST_DEVICE static constexpr int ShiftOfQuad(unsigned quad) {
    return quad % (8 / kBits) * kBits;
  }

  INFINI_OPS_HOST_DEVICE std::uint32_t ReadQuad(int row, int quad) const {
    return words[WordOfQuad(row, quad)] >> ShiftOfQuad(quad) & EachByte(kMask);
  }

  // Into a word that began as zeros.
  INFINI_OPS_HOST_DEVICE void WriteQuad(int row, int quad, std::uint32_t codes) {
    words[WordOfQuad(row, quad)] |= (codes & EachByte(kMask)) << ShiftOfQuad(quad);
  }

  std::uint32_t words[kTileRows * kTileColumns * kBits / 32];
};

// The codes of a tile. Those of 5 and 6 bits are four low bits, and a second plane for the rest.
template <int kBits>
struct TileCodes {
  template <int kCount>
  INFINI_OPS_HOST_DEVICE void Read(int row, int column, int (&codes)[kCount]) const {
    low.Read(row, column, codes);
    high.template Read<4>(row, column, codes);
  }

  template <int kCount>
  INFINI_OPS_HOST_DEVICE void Write(int row, int column, const int (&codes)[kCount]) {
    low.Write(row, column, codes);
    high.template Write<4>(row, column, codes);
  }

  INFINI_OPS_HOST_DEVICE std::uint32_t ReadQuad(int row, int quad) const {
    return low.ReadQuad(row, quad) | high.ReadQuad(row, quad) << 4;
  }

  INFINI_OPS_HOST_DEVICE void WriteQuad(int row, int quad, std::uint32_t codes) {
    low.WriteQuad(row, quad, codes);
    high.WriteQuad(row, quad, codes >> 4);
  }

  CodePlane<4> low;
  CodePlane<kBits - 4> high;
};

template <>
struct TileCodes<4> : CodePlane<4> {};
template <>
struct TileCodes<8> : CodePlane<8> {};

// Codes of e2m1. For tensor cores, the bits of a word's four pairs are so mingled that each pair
// reaches its place in two bf16 in two instructions on average, where nibbles take over three.
struct Fp4Plane : TileCodes<4> {
  static constexpr std::uint32_t kSigns = 0x8000'8000, kMagnitudes = 0x01c0'01c0;

  // A word that has pair `place` in `kSigns` and `kMagnitudes`. Its other bits mean nothing.
  INFINI_OPS_HOST_DEVICE static constexpr std::uint32_t Align(std::uint32_t word, int place) {
    if (place < 2) return word << 3 * place;
    const std::uint32_t rotated = word << 6 | word >> 26;
    // The last pair has the bits that are left, and three copies of them do not collide.
    return place == 2 ? rotated : (rotated & kLeftOver) * (1 << 3 | 1 << 8 | 1 << 14);
  }

  template <int kCount>
  INFINI_OPS_HOST_DEVICE void Read(int row, int column, int (&codes)[kCount]) const {
    for (int i = 0; i < kCount; ++i) {
      const int pair = PairOf(row, column) + PairOf(0, i);
      const std::uint32_t word = words[IndexOf(LaneOf(row, column) + LaneOf(0, i), pair / 4)];
      const std::uint32_t bits = Align(word, pair % 4) >> i % 2 * 16;
      codes[i] = static_cast<int>((bits >> 6 & 7) | (bits >> 12 & 8));
    }
  }

  template <int kCount>
  INFINI_OPS_HOST_DEVICE void Write(int row, int column, const int (&codes)[kCount]) {
    for (int i = 0; i < kCount; i += 2) {
      const int pair = PairOf(row, column) + PairOf(0, i);
      const std::uint32_t both = (codes[i] & kMask) | (codes[i + 1] & kMask) << 16;
      words[IndexOf(LaneOf(row, column) + LaneOf(0, i), pair / 4)] |=
          Mingle((both << 12 & kSigns) | (both << 6 & kMagnitudes), pair % 4);
    }
  }

 private:
  static constexpr std::uint32_t kLeftOver = 0x001b'001b;

  // The reverse of `Align`, for bits that are otherwise zeros.
  INFINI_OPS_HOST_DEVICE static constexpr std::uint32_t Mingle(std::uint32_t bits, int place) {
    if (place < 3) return bits >> 3 * place;
    const std::uint32_t rotated = (bits >> 3 | bits >> 8 | bits >> 14) & kLeftOver;
    return rotated >> 6 | rotated << 26;
  }
};

// A value for each row of a tile, in the order of the rows on the CPU. A lane of a GPU has rows `r`
// and `r + 8`, which lie side by side there.
template <typename T>
struct RowValues {
  T values[kTileRows];
};

}  // namespace infini::ops
