// From the codes of a tile to numbers, for `kLanes` rows at once. A decoder has:
//
//   Codes            the type with which its tiles begin
//   kGroupColumns    the adjacent weights that share a scale: 16 or 32
//   Values(quad)     for codes that stand for integers: an unsigned byte each, at most `kLargest`
//   Weight(quad, i, scale, offset)   column `i` of the quad, as `dequantize` gives it

#pragma once

#include <cstdint>

#include "cpu/base/simd.h"
#include "cpu/base/simd/bytes.h"
#include "cpu/product/words.h"
#include "primitives/product/formats/format.h"
#include "primitives/product/formats/tiles.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// Kernels take a tile's columns a run at a time.
inline constexpr int kRunColumns = 32;
inline constexpr int kRunQuads = kRunColumns / kQuadColumns;
inline constexpr int kRunsPerTile = kTileColumns / kRunColumns;

// Quad `quad` of a run, which should be a constant, with the codes at bit `kFirstBit` of their
// bytes.
template <int kFirstBit = 0, int kBits>
INFINI_OPS_SIMD_INLINE BitVector LoadQuad(const CodePlane<kBits>& plane, int row, int64_t run,
                                          int quad) {
  using Plane = CodePlane<kBits>;
  const std::uint32_t* const of_run = plane.words + run * Plane::WordOfQuad(0, kRunQuads) + row;
  BitVector words = LoadWords(of_run + Plane::WordOfQuad(0, quad));
#if defined(__AVX2__)
  asm("" : "+v"(words));  // Or GCC loads them again for each use.
#endif
  const int shift = Plane::ShiftOfQuad(quad) - kFirstBit;
  return (shift < 0 ? words << -shift : words >> shift) & EachByte(Plane::kMask << kFirstBit);
}

template <int kBits>
requires(kBits == 5 || kBits == 6) INFINI_OPS_SIMD_INLINE BitVector
    LoadQuad(const TileCodes<kBits>& codes, int row, int64_t run, int quad) {
  return LoadQuad(codes.low, row, run, quad) | LoadQuad<4>(codes.high, row, run, quad);
}

// A code is its own value.
template <int kBits, int kGroup = 32>
struct LinearCodes {
  using Codes = TileCodes<kBits>;
  static constexpr int kGroupColumns = kGroup;
  static constexpr int kLargest = (1 << kBits) - 1;

  INFINI_OPS_SIMD_INLINE static BitVector Values(BitVector quad) { return quad; }

  INFINI_OPS_SIMD_INLINE static Vector Weight(BitVector quad, int i, Vector scale, Vector offset) {
    return Fma(ToFloats(ByteOf(quad, i)), scale, offset);
  }
};

// A code picks one of 16 int8, which are at least `-kZero` and at most `kTop`.
template <std::uint64_t kLow, std::uint64_t kHigh, int kZero, int kTop, int kGroup>
struct TableCodes {
  using Codes = TileCodes<4>;
  static constexpr int kGroupColumns = kGroup;
  static constexpr int kZeroPoint = kZero;
  static constexpr int kLargest = kZero + kTop;

  INFINI_OPS_SIMD_INLINE static BitVector Values(BitVector quad) {
    using Bytes [[gnu::vector_size(kLanes * 4)]] = std::uint8_t;
    const Bytes table = BitCast<Bytes>(RepeatBytes(kLow, kHigh)) + std::uint8_t{kZero};
    return PickBytes(BitCast<BitVector>(table), quad);
  }

  // Without the offset, which overflows before the largest scales of `mxfp4` do.
  INFINI_OPS_SIMD_INLINE static Vector Weight(BitVector quad, int i, Vector scale,
                                              Vector /*offset*/) {
    const BitVector integers = PickBytes(RepeatBytes(kLow, kHigh), quad);
    return ToFloats(BitCast<IntVector>(integers << (24 - 8 * i)) >> 24) * scale;
  }
};

using NonLinearCodes = TableCodes<kNonLinearLow, kNonLinearHigh, 127, 113, 32>;

// Twice the values of fp4.
template <int kGroup>
using Fp4Codes = TableCodes<0x0c08060403020100, 0xf4f8fafcfdfeff00, 12, 12, kGroup>;

// No denormal float arises on the way, since multiplying one is slow.
INFINI_OPS_SIMD_INLINE Vector Fp8InTopByte(BitVector words) {
  constexpr std::uint32_t kMagnitude = 0x7fU << 20;
  const BitVector magnitude = words >> 4 & kMagnitude;
  const auto if_normal = BitCast<Vector>(magnitude + (120U << 23));
  const Vector value = Min(if_normal, Fma(if_normal, Broadcast(2), Broadcast(-0x1p-6F)));
  const auto nan = BitCast<BitVector>(magnitude == kMagnitude);
  return BitCast<Vector>(BitCast<BitVector>(value) | (words & 0x80000000U) | nan);
}

struct Fp8Codes {
  using Codes = TileCodes<8>;
  static constexpr int kGroupColumns = 32;

  INFINI_OPS_SIMD_INLINE static Vector Weight(BitVector quad, int i, Vector scale,
                                              Vector /*offset*/) {
    return Fp8InTopByte(quad << (24 - 8 * i)) * scale;
  }
};

template <int kBits>
LinearCodes<kBits> DecoderOfTile(const IntegerTile<kBits>& tile);
template <int kBits>
LinearCodes<kBits> DecoderOfTile(const AffineTile<kBits>& tile);
template <int kBits>
LinearCodes<kBits> DecoderOfTile(const KQuantTile<kBits>& tile);
LinearCodes<6, 16> DecoderOfTile(const Q6KTile& tile);
NonLinearCodes DecoderOfTile(const Iq4NlTile& tile);
NonLinearCodes DecoderOfTile(const Iq4XsTile& tile);
Fp4Codes<32> DecoderOfTile(const MxFp4Tile& tile);
Fp4Codes<16> DecoderOfTile(const NvFp4Tile& tile);
Fp8Codes DecoderOfTile(const Fp8Tile& tile);
Fp8Codes DecoderOfTile(const Fp8BlockTile& tile);

// Others are left to the general kernel.
void DecoderOfTile(...);

template <typename Tile>
using DecoderFor = decltype(DecoderOfTile(Tile()));

// The layouts whose decoders have `Values`, and all that have one.
inline constexpr Features kIntegerLayouts(PackedLayout::kInt4, PackedLayout::kInt5,
                                          PackedLayout::kInt8, PackedLayout::kAffine4,
                                          PackedLayout::kAffine5, PackedLayout::kQ4K,
                                          PackedLayout::kQ5K, PackedLayout::kQ6K,
                                          PackedLayout::kIq4Nl, PackedLayout::kIq4Xs,
                                          PackedLayout::kMxFp4, PackedLayout::kNvFp4);
inline constexpr Features kDecoderLayouts(kIntegerLayouts, PackedLayout::kFp8,
                                          PackedLayout::kFp8Blocks);

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
