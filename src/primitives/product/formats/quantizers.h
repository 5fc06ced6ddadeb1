#pragma once

// Readers that round a float weight to the nearest codes. Each works out a group's scale at its
// first run, so it must be given whole groups, from left to right.

#include <cstdint>

#include "primitives/product/formats/checkpoint.h"

namespace infini::ops {

// The least and the greatest of zero and a group's finite weights.
struct GroupRange {
  float least = 0;
  float greatest = 0;

  INFINI_OPS_HOST_DEVICE float Magnitude() const { return -least > greatest ? -least : greatest; }
};

struct FloatMatrix : StoredMatrix {
  // Scales are normal fp32 numbers, and so small that no code times one overflows.
  static constexpr float kLeastScale = 0x1p-126F;
  static constexpr float kGreatestScale = 0x1p119F;
  static constexpr float kLeastHalf = 0x1p-24F;
  static constexpr float kGreatestHalf = 65504;

  // NaN stays.
  INFINI_OPS_HOST_DEVICE static float Clamp(float x, float least, float greatest) {
    const float raised = x < least ? least : x;
    return raised > greatest ? greatest : raised;
  }

  INFINI_OPS_HOST_DEVICE static float ZeroIfNan(float x) { return x == x ? x : 0; }

  // Zeros past the end of the row.
  INFINI_OPS_HOST_DEVICE void LoadRun(const TilePlace& place, float (&weights)[kPackedRun]) const {
    if (stored.weight_dtype == DataType::kBFloat16) return LoadRunOf<BFloat16>(place, weights);
    if (stored.weight_dtype == DataType::kFloat16) return LoadRunOf<Half>(place, weights);
    LoadRunOf<float>(place, weights);
  }

  // Of the group that begins at `place`.
  INFINI_OPS_HOST_DEVICE GroupRange RangeFrom(TilePlace place) const {
    const int end = place.column + place.format.group_size;
    GroupRange range;
    for (; place.column < end && place.column < place.format.k; place.column += kPackedRun) {
      float weights[kPackedRun];
      LoadRun(place, weights);
      for (const float weight : weights) {
        const float finite = weight - weight == 0 ? weight : 0;
        range.least = finite < range.least ? finite : range.least;
        range.greatest = finite > range.greatest ? finite : range.greatest;
      }
    }
    return range;
  }

 private:
  template <typename T>
  INFINI_OPS_HOST_DEVICE void LoadRunOf(const TilePlace& place,
                                        float (&weights)[kPackedRun]) const {
    const T* const first = stored.weight.At<const T>(expert, place.row, place.column);
    const int count = place.format.k - place.column;
    for (int i = 0; i < kPackedRun; ++i) {
      weights[i] = i < count ? ToFloat(first[i * stored.weight.column_stride]) : 0;
    }
  }
};

// The codes span the group's range, or without zero points its largest magnitude on both sides.
// The scale is rounded up, so that no weight is more than half of it from a code.
template <int kBits>
struct IntegerQuantizer : FloatMatrix {
  using Tile = IntegerTile<kBits>;

  INFINI_OPS_HOST_DEVICE void Read(const TilePlace& place, Tile& tile, RunCodes& codes) {
    const PackedFormat& format = place.format;
    if (place.column % format.group_size == 0) Choose(format, RangeFrom(place));
    const int slot = place.Slot();
    place.Of(tile.scales()[slot]) = scale_bits;
    if (format.has_zero_points) {
      place.Of(tile.zero_points(format.scale_slots)[slot]) = static_cast<std::uint8_t>(zero_point);
    }
    float weights[kPackedRun];
    LoadRun(place, weights);
    for (int i = 0; i < kPackedRun; ++i) {
      const float steps = Clamp(ZeroIfNan(weights[i]) / scale, -zero_point, kSteps - zero_point);
      codes[i] = static_cast<int>(RoundToEven(steps) + zero_point);
    }
  }

  float scale = 0;
  float zero_point = 0;
  std::uint16_t scale_bits = 0;

 private:
  static constexpr float kSteps = (1 << kBits) - 1;

  // For a small `x`: the sum's last place is worth 1. `rintf` is a call on plain x86-64.
  INFINI_OPS_HOST_DEVICE static float RoundToEven(float x) { return x + 0x1.8p23F - 0x1.8p23F; }

  INFINI_OPS_HOST_DEVICE void Choose(const PackedFormat& format, const GroupRange& range) {
    const float exact = format.has_zero_points ? (range.greatest - range.least) / kSteps
                                               : range.Magnitude() / (kSteps / 2);
    if (format.scale_dtype == DataType::kFloat16) {
      RoundScaleUp<Half>(Clamp(exact, kLeastHalf, kGreatestHalf));
    } else {
      RoundScaleUp<BFloat16>(Clamp(exact, kLeastScale, kGreatestScale));
    }
    zero_point = format.has_zero_points ? RoundToEven(Clamp(-range.least / scale, 0, kSteps))
                                        : (kSteps + 1) / 2;
  }

  template <typename T>
  INFINI_OPS_HOST_DEVICE void RoundScaleUp(float exact) {
    T rounded = FromFloat<T>(exact);
    if (ToFloat(rounded) < exact) ++rounded.bits;
    scale = ToFloat(rounded);
    scale_bits = rounded.bits;
  }
};

// `q4_0` and `q8_0`, with the arithmetic of `gguf`'s quantizer: codes come from the scale before it
// is rounded to fp16, and `q4_0` gives code 0 to the first weight of the largest magnitude.
template <int kBits>
struct GgufQuantizer : FloatMatrix {
  using Tile = IntegerTile<kBits>;

  INFINI_OPS_HOST_DEVICE void Read(const TilePlace& place, Tile& tile, RunCodes& codes) {
    if (place.column % place.format.group_size == 0) {
      const GroupRange range = RangeFrom(place);
      const float exact = kBits == 8 ? range.Magnitude() / 127 : FirstExtreme(place, range) / -8;
      scale = Clamp(exact, -kGreatestHalf, kGreatestHalf);
    }
    place.Of(tile.scales()[place.Slot()]) = FromFloat<Half>(scale).bits;
    const float inverse = scale == 0 ? 0 : 1 / scale;
    float weights[kPackedRun];
    LoadRun(place, weights);
    for (int i = 0; i < kPackedRun; ++i) {
      // Adding 0 keeps the product out of a fused multiply-add below, which would not round it.
      const float steps = ZeroIfNan(weights[i] * inverse + 0.0F);
      if constexpr (kBits == 8) {
        // Halves round away from zero.
        const int halves = static_cast<int>(2 * Clamp(steps, -127, 127));
        codes[i] = 128 + halves - halves / 2;
      } else {
        codes[i] = static_cast<int>(Clamp(steps + 8.5F, 0, 15));
      }
    }
  }

  float scale = 0;

 private:
  INFINI_OPS_HOST_DEVICE float FirstExtreme(const TilePlace& place, const GroupRange& range) const {
    if (-range.least != range.greatest) {
      return -range.least > range.greatest ? range.least : range.greatest;
    }
    for (int i = 0; i < place.format.group_size; ++i) {
      const float weight = LoadFloat(stored.weight.data, stored.weight_dtype,
                                     stored.weight.Offset(expert, place.row, place.column + i));
      if (weight == range.least || weight == range.greatest) return weight;
    }
    return 0;
  }
};

// The largest magnitude of a row, or of each 128 of its weights, becomes the largest fp8.
template <typename ByteTile>
struct Fp8Quantizer : FloatMatrix {
  using Tile = ByteTile;

  INFINI_OPS_HOST_DEVICE void Read(const TilePlace& place, Tile& tile, RunCodes& codes) {
    constexpr float kGreatestFp8 = 448;
    if (place.column % place.format.group_size == 0) {
      scale = Clamp(RangeFrom(place).Magnitude() / kGreatestFp8, kLeastScale, kGreatestScale);
    }
    if constexpr (!kHasRowScales<Tile>) place.Of(tile.scale) = scale;
    float weights[kPackedRun];
    LoadRun(place, weights);
    for (int i = 0; i < kPackedRun; ++i) {
      codes[i] = FromFloat<Float8E4M3>(Clamp(weights[i] / scale, -kGreatestFp8, kGreatestFp8)).bits;
    }
  }

  INFINI_OPS_HOST_DEVICE float RowScale(int /*row*/) const { return scale; }

  float scale = 0;
};

}  // namespace infini::ops
