#pragma once

// A lane's share of the codes and scales of a tile in shared memory. It has two rows, 0 and 1, and
// pair `p` of its codes, as `CodePlane::PairOf` counts them, is in row `p % 2`.

#include <cstdint>
#include <type_traits>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/product/sm80/packed/pairs.cuh"
#include "primitives/product/formats/tiles.h"

namespace infini::ops::gpu::packed {

// The values of this lane's two rows, in one word.
template <typename Value>
__device__ __forceinline__ auto OwnPair(const RowValues<Value>& values) {
  return *reinterpret_cast<const Word<2 * sizeof(Value)>*>(&values.values[Lane() / 4 * 2]);
}

// The same for bytes, with each in the low byte of a half.
template <typename Byte>
__device__ __forceinline__ uint32_t OwnBytes(const RowValues<Byte>& values) {
  return __byte_perm(OwnPair(values), 0, 0x4140);
}

// `scale * multiplier` for this lane's two rows, rounded once.
template <typename T, typename Byte>
__device__ __forceinline__ uint32_t ScaledBytes(float2 scales, const RowValues<Byte>& multipliers) {
  constexpr int kBias = std::is_signed_v<Byte> ? 128 : 0;
  const uint32_t bytes = OwnPair(multipliers) ^ kBias * 0x101;
  const auto product = [&](float scale, int row) {
    // In the mantissa of 2^23 a byte needs no conversion.
    const float biased = BitCast<float>(__byte_perm(bytes, 0x4b000000, 0x7440 + row));
    return kBias == 0 ? fmaf(biased, scale, -0x1p23F * scale)
                      : (biased - (0x1p23F + kBias)) * scale;
  };
  return PackPair<T>(product(scales.x, 0), product(scales.y, 1));
}

// The codes in a plane, which it loads a vector at a time as the blocks of 32 columns go by.
template <int kBits>
class PlaneReader {
 public:
  __device__ __forceinline__ void Load(const CodePlane<kBits>& plane, int block) {
    if (block * kBits % (2 * kWords) != 0) return;
    words_ = Words::Load(plane.words + plane.IndexOf(Lane(), block * kBits / 2));
  }

  __device__ __forceinline__ uint32_t WordOf(int pair) const {
    return words_[pair * kBits / 16 % kWords];
  }
  __device__ static constexpr int BitOf(int pair) { return pair * kBits % 16; }

 private:
  static constexpr int kWords = CodePlane<kBits>::kVectorWords;
  using Words = Vector<uint32_t, kWords>;
  Words words_;
};

template <typename T, int kBits>
class IntegerReader : public Integers<T, kBits == 4> {
  using Base = Integers<T, kBits == 4>;

 public:
  __device__ __forceinline__ void Load(const TileCodes<kBits>& codes, int block) {
    if constexpr (kHasTwoPlanes) {
      low_.Load(codes.low, block);
      high_.Load(codes.high, block);
    } else {
      low_.Load(codes, block);
    }
  }

  // As `Integers::Of` gives them.
  __device__ __forceinline__ uint32_t CodesOf(int pair) const {
    const int shift = low_.BitOf(pair) - Base::FirstBit(pair % 2);
    const uint32_t low = Base::Of(low_.WordOf(pair) >> shift, (1 << kLowBits) - 1, pair % 2);
    if constexpr (!kHasTwoPlanes) return low;
    return MaskOr(ShiftLeft(high_.WordOf(pair), 4 - high_.BitOf(pair)), Twice((1 << kBits) - 16),
                  low);
  }

  __device__ __forceinline__ uint32_t Minus(int pair, uint32_t offsets) const {
    return Base::Minus(CodesOf(pair), offsets, pair % 2);
  }

 private:
  static constexpr bool kHasTwoPlanes = kBits % 4 != 0;
  static constexpr int kLowBits = kBits == 8 ? 8 : 4;
  PlaneReader<kLowBits> low_;
  PlaneReader<kHasTwoPlanes ? kBits - 4 : 1> high_;
};

// `scale * code + offset`, for scales within 64 times the range of fp16. bf16 has so much more
// range that a scale can make up for most of a denormal code, and one instruction then does it all.
template <typename T, int kBits>
class AffineReader : public IntegerReader<T, kBits> {
 public:
  static constexpr float kDeficit = kIsHalf<T> ? 1 : 0x1p45F;

  // The fp16 scales and offsets of two rows, as `WeightsOf` takes them once they are rounded.
  __device__ __forceinline__ static float2 Scales(uint32_t halves) {
    const float2 scales = ToFloats<Half>(halves);
    if constexpr (kIsHalf<T>) return scales;
    return {scales.x * 0x1p88F, scales.y * (kBits == 4 ? 0x1p84F : 0x1p88F)};
  }
  __device__ __forceinline__ static float2 Addends(uint32_t halves) {
    const float2 offsets = ToFloats<Half>(halves);
    return {offsets.x / kDeficit, offsets.y / kDeficit};
  }

  __device__ __forceinline__ uint32_t WeightsOf(int pair, uint32_t scales, uint32_t addends) const {
    return Fma<T>(kIsHalf<T> ? this->Minus(pair, this->Offsets(0)) : this->CodesOf(pair),
                  Broadcast(scales, pair % 2), Broadcast(addends, pair % 2));
  }
};

// The bits of an e2m1 in the fields of `T` are too small by 2 to the difference of their exponent
// biases, denormals included.
template <typename T>
class E2M1Reader : public PlaneReader<4> {
 public:
  static constexpr int kLog2Deficit = kExponentBias<T> - 1;

  __device__ __forceinline__ uint32_t UnscaledOf(int pair) const {
    constexpr int kShift = kMantissaBits<T> - kMantissaBits<BFloat16>;
    const uint32_t bits = Fp4Plane::Align(WordOf(pair), pair % 4);
    if constexpr (kShift == 0) return bits & (kSigns | Fp4Plane::kMagnitudes);
    return MaskOr(bits << kShift, Fp4Plane::kMagnitudes << kShift, bits & kSigns);
  }
};

// A NaN anywhere in a row spoils all of its sums. So it is enough that the row's last pair in the
// tile becomes NaN, which takes half the instructions.
template <typename T>
class Fp8Reader : public PlaneReader<8> {
 public:
  __device__ __forceinline__ uint32_t ValuesOf(int pair) {
    constexpr int kFirstOfLast = 30;
    const int row = pair % 2;
    if (row == 0) marks_ |= MarkFp8NaNs(WordOf(pair));
    return WidenFp8<T>(WordOf(pair), row, row + 2, pair < kFirstOfLast ? nullptr : &marks_);
  }

 private:
  uint32_t marks_ = 0;
};

// The values of the codes of `iq4_nl` and `iq4_xs`.
template <typename T>
class NonLinearReader : public PlaneReader<4> {
  using Bytes = Integers<T, false>;

 public:
  static constexpr float kDeficit = Bytes::kDeficit;

  __device__ __forceinline__ uint32_t ValuesOf(int pair) const {
    const uint32_t word = WordOf(pair);
    const uint32_t bytes = __byte_perm(LookUp(word), LookUp(word >> 16), 0x0400 + pair % 4 * 0x101);
    return Bytes::Minus(Bytes::Of(bytes, 0xff, 0), Bytes::Offsets(Twice(128)), 0);
  }

 private:
  // 128 plus the value of each of four codes.
  __device__ __forceinline__ static uint32_t LookUp(uint32_t codes) {
    const auto among = [&](uint64_t eight) {
      eight ^= 0x8080808080808080;
      return __byte_perm(static_cast<uint32_t>(eight), static_cast<uint32_t>(eight >> 32), codes);
    };
    return __byte_perm(among(kNonLinearLow), among(kNonLinearHigh),
                       MaskOr(codes >> 1, 0x4444, 0x3210));
  }
};

}  // namespace infini::ops::gpu::packed
