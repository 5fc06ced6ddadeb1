#pragma once

// A tile of packed weights in shared memory, as a warp's operands for `mma.sync` or `wgmma`. There
// is a decoder for each struct of `formats/tiles.h`, and the kernels know nothing else of a format.
//
// `Decode(block, fragments)` gives the weights of 32 columns, rounded to `T`. It must be called for
// blocks 0 to 3 in turn, from an unrolled loop.

#include <cstdint>

#include "gpu/product/sm80/packed/readers.cuh"
#include "primitives/product/formats/format.h"

namespace infini::ops::gpu::packed {

inline constexpr int kTileBlocks = 4;

// Two left operands of 16 x 16.
using Fragments = uint32_t[2][4];

// Sets each register to `weights(pair, row)`.
template <typename Weights>
__device__ __forceinline__ void Fill(Fragments& fragments, int block, const Weights& weights) {
#pragma unroll
  for (int i = 0; i < 8; ++i) fragments[i / 4][i % 4] = weights(8 * block + i, i % 2);
}

template <typename T>
__device__ __forceinline__ void Scale(Fragments& fragments, uint32_t scales) {
  Fill(fragments, 0, [&](int i, int row) {
    return Multiply<T>(fragments[i / 4][i % 4], Broadcast(scales, row));
  });
}

// What a decoder has, unless it says otherwise.
template <typename Tile>
class TileDecoder {
 public:
  static constexpr int kCodeBytes = sizeof(Tile::codes);
  // The power of two by which its weights are too small. The sums make up for it.
  static constexpr float kDeficit = 1;
  // Whether a row of a tile has one scale. It then also has `DecodeUnscaled` and `TileScales`.
  static constexpr bool kHasTileScales = false;

  __device__ __forceinline__ TileDecoder(const char* tile, const PackedFormat& format)
      : tile_(*reinterpret_cast<const Tile*>(tile)), format_(format) {}

 protected:
  const Tile& tile_;
  const PackedFormat& format_;
};

// Groups of 32 and 64 have a scale for each block, and larger ones one for the tile.
template <typename T, int kBits, bool kHasBlockScales>
class IntegerDecoder : public TileDecoder<IntegerTile<kBits>> {
 public:
  static constexpr float kDeficit = IntegerReader<T, kBits>::kDeficit;
  static constexpr bool kHasTileScales = !kHasBlockScales;
  using TileDecoder<IntegerTile<kBits>>::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    DecodeUnscaled(block, fragments);
    Scale<T>(fragments, HasOwnScales() ? scales_ : Convert<T, Other>(scales_));
  }

  __device__ __forceinline__ void DecodeUnscaled(int block, Fragments& fragments) {
    codes_.Load(this->tile_.codes, block);
    if (kHasBlockScales || block == 0) LoadGroup(block);
    Fill(fragments, block, [&](int pair, int) { return codes_.Minus(pair, offsets_); });
  }

  __device__ __forceinline__ float2 TileScales() const {
    return HasOwnScales() ? ToFloats<T>(scales_) : ToFloats<Other>(scales_);
  }

 private:
  using Other = std::conditional_t<kIsHalf<T>, BFloat16, Half>;

  __device__ __forceinline__ bool HasOwnScales() const {
    return (this->format_.scale_dtype == DataType::kFloat16) == kIsHalf<T>;
  }

  __device__ __forceinline__ void LoadGroup(int block) {
    const PackedFormat& format = this->format_;
    const int slots = kHasBlockScales ? format.scale_slots : 1;
    const int slot = slots == kTileBlocks ? block : block / 2;
    scales_ = OwnPair(this->tile_.scales()[slot]);
    offsets_ =
        codes_.Offsets(format.has_zero_points ? OwnBytes(this->tile_.zero_points(slots)[slot])
                                              : Twice(1 << (kBits - 1)));
  }

  IntegerReader<T, kBits> codes_;
  uint32_t scales_;
  uint32_t offsets_;
};

template <typename T, int kBits>
class AffineDecoder : public TileDecoder<AffineTile<kBits>> {
 public:
  static constexpr float kDeficit = AffineReader<T, kBits>::kDeficit;
  using TileDecoder<AffineTile<kBits>>::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    const auto& tile = this->tile_;
    codes_.Load(tile.codes, block);
    const uint32_t scales = Round<T>(codes_.Scales(OwnPair(tile.scales[block])));
    const uint32_t addends = Round<T>(codes_.Addends(OwnPair(tile.offsets[block])));
    Fill(fragments, block, [&](int pair, int) { return codes_.WeightsOf(pair, scales, addends); });
  }

 private:
  AffineReader<T, kBits> codes_;
};

// `q4_0`, `q5_0` and `q8_0` in bf16. Their zero point is a power of two, so it makes an exact
// offset.
template <int kBits>
class SymmetricBlockDecoder : public TileDecoder<IntegerTile<kBits>> {
 public:
  static constexpr float kDeficit = AffineReader<BFloat16, kBits>::kDeficit;
  using TileDecoder<IntegerTile<kBits>>::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    codes_.Load(this->tile_.codes, block);
    const uint32_t scales = Round<BFloat16>(codes_.Scales(OwnPair(this->tile_.scales()[block])));
    constexpr uint32_t kZeroPoint = 1 << (kBits - 1);
    const uint32_t zero_points = kZeroPoint | kZeroPoint << (16 + codes_.FirstBit(1));
    const uint32_t addends = Multiply<BFloat16>(scales, zero_points | kSigns);
    Fill(fragments, block, [&](int pair, int) { return codes_.WeightsOf(pair, scales, addends); });
  }

 private:
  AffineReader<BFloat16, kBits> codes_;
};

template <typename T, int kBits>
class KQuantDecoder : public TileDecoder<KQuantTile<kBits>> {
 public:
  static constexpr float kDeficit = AffineReader<T, kBits>::kDeficit;
  using TileDecoder<KQuantTile<kBits>>::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    const auto& tile = this->tile_;
    codes_.Load(tile.codes, block);
    if (block == 0) {
      scales_ = codes_.Scales(OwnPair(tile.scale));
      min_scales_ = codes_.Addends(OwnPair(tile.min_scale) ^ kSigns);
    }
    const uint32_t scales = ScaledBytes<T>(scales_, tile.multipliers[block]);
    const uint32_t addends = ScaledBytes<T>(min_scales_, tile.mins[block]);
    Fill(fragments, block, [&](int pair, int) { return codes_.WeightsOf(pair, scales, addends); });
  }

 private:
  AffineReader<T, kBits> codes_;
  float2 scales_;
  float2 min_scales_;
};

template <typename T>
class Q6KDecoder : public TileDecoder<Q6KTile> {
 public:
  static constexpr float kDeficit = IntegerReader<T, 6>::kDeficit;
  using TileDecoder::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    codes_.Load(tile_.codes, block);
    if (block == 0) scales_ = ToFloats<Half>(OwnPair(tile_.scale));
    const uint32_t scales[] = {ScaledBytes<T>(scales_, tile_.multipliers[2 * block]),
                               ScaledBytes<T>(scales_, tile_.multipliers[2 * block + 1])};
    Fill(fragments, block, [&](int pair, int row) {
      return Multiply<T>(codes_.Minus(pair, codes_.Offsets(Twice(32))),
                         Broadcast(scales[pair / 4 % 2], row));
    });
  }

 private:
  IntegerReader<T, 6> codes_;
  float2 scales_;
};

// For `Iq4NlTile` and `Iq4XsTile`.
template <typename T, typename Tile>
class NonLinearDecoder : public TileDecoder<Tile> {
 public:
  static constexpr float kDeficit = NonLinearReader<T>::kDeficit;
  using TileDecoder<Tile>::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    codes_.Load(this->tile_.codes, block);
    Fill(fragments, block, [&](int pair, int) { return codes_.ValuesOf(pair); });
    Scale<T>(fragments, ScalesOf(this->tile_, block));
  }

 private:
  __device__ __forceinline__ static uint32_t ScalesOf(const Iq4NlTile& tile, int block) {
    return Convert<T, Half>(OwnPair(tile.scales[block]));
  }
  __device__ __forceinline__ static uint32_t ScalesOf(const Iq4XsTile& tile, int block) {
    return ScaledBytes<T>(ToFloats<Half>(OwnPair(tile.scale)), tile.multipliers[block]);
  }

  NonLinearReader<T> codes_;
};

template <typename T>
class MxFp4Decoder : public TileDecoder<MxFp4Tile> {
 public:
  using TileDecoder::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    codes_.Load(tile_.codes, block);
    Fill(fragments, block, [&](int pair, int) {
      // Folded into the scale, the codes' deficit could overflow it.
      return Multiply<T>(codes_.UnscaledOf(pair), PowerOfTwo<T>(E2M1Reader<T>::kLog2Deficit));
    });
    const uint32_t exponents = OwnBytes(tile_.exponents[block]);
    Scale<T>(fragments, Convert<T, BFloat16>(exponents << kMantissaBits<BFloat16>));
  }

 private:
  E2M1Reader<T> codes_;
};

// The scales make up as much of the codes' deficit as they have room for. The weights are exact.
template <typename T>
class NvFp4Decoder : public TileDecoder<NvFp4Tile> {
  static constexpr int kScaleRoom = kExponentBias<T> - 8;

 public:
  static constexpr float kDeficit = 1 << (E2M1Reader<T>::kLog2Deficit - kScaleRoom);
  using TileDecoder::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    codes_.Load(tile_.codes, block);
    const uint32_t scales[] = {ScalesOf(2 * block), ScalesOf(2 * block + 1)};
    Fill(fragments, block, [&](int pair, int row) {
      return Multiply<T>(codes_.UnscaledOf(pair), Broadcast(scales[pair / 4 % 2], row));
    });
  }

 private:
  __device__ __forceinline__ uint32_t ScalesOf(int index) const {
    const uint32_t bytes = OwnPair(tile_.scales[index]), marks = MarkFp8NaNs(bytes);
    return Multiply<T>(WidenFp8<T>(bytes, 0, 1, &marks), PowerOfTwo<T>(kScaleRoom));
  }

  E2M1Reader<T> codes_;
};

template <typename T>
class Fp8Decoder : public TileDecoder<Fp8Tile> {
 public:
  using TileDecoder::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    codes_.Load(tile_.codes, block);
    Fill(fragments, block, [&](int pair, int) { return codes_.ValuesOf(pair); });
  }

 private:
  Fp8Reader<T> codes_;
};

template <typename T>
class Fp8BlockDecoder : public TileDecoder<Fp8BlockTile> {
 public:
  static constexpr bool kHasTileScales = true;
  using TileDecoder::TileDecoder;

  __device__ __forceinline__ void Decode(int block, Fragments& fragments) {
    DecodeUnscaled(block, fragments);
    Scale<T>(fragments, Round<T>(scales_));
  }

  __device__ __forceinline__ void DecodeUnscaled(int block, Fragments& fragments) {
    codes_.Load(tile_.codes, block);
    if (block == 0) scales_ = BitCast<float2>(OwnPair(tile_.scale));
    Fill(fragments, block, [&](int pair, int) { return codes_.ValuesOf(pair); });
  }

  __device__ __forceinline__ float2 TileScales() const { return scales_; }

 private:
  Fp8Reader<T> codes_;
  float2 scales_;
};

}  // namespace infini::ops::gpu::packed
