#pragma once

// The bytes of a tile, for each layout. An array of scales has an entry for each equal share of the
// tile's columns. A GGUF block of 256 is two tiles, which both hold its `scale`.

#include <cstdint>

#include "primitives/product/formats/tile.h"

namespace infini::ops {

// `(code - zero_point) * scale`. The scales are fp16 or bf16, for each group that the tile touches:
// `slots` of them. Their zero points follow them, if the format has any; they are
// `2^(kBits - 1)` otherwise. GGUF's `q4_0`, `q5_0` and `q8_0` are such tiles with groups of 32.
template <int kBits>
struct IntegerTile {
  INFINI_OPS_HOST_DEVICE static constexpr int Bytes(int slots, bool has_zero_points) {
    return sizeof(IntegerTile) + slots * kTileRows * (has_zero_points ? 3 : 2);
  }

  INFINI_OPS_HOST_DEVICE const RowValues<std::uint16_t>* scales() const {
    return reinterpret_cast<const RowValues<std::uint16_t>*>(this + 1);
  }
  INFINI_OPS_HOST_DEVICE const RowValues<std::uint8_t>* zero_points(int slots) const {
    return reinterpret_cast<const RowValues<std::uint8_t>*>(scales() + slots);
  }
  INFINI_OPS_HOST_DEVICE RowValues<std::uint16_t>* scales() {
    return reinterpret_cast<RowValues<std::uint16_t>*>(this + 1);
  }
  INFINI_OPS_HOST_DEVICE RowValues<std::uint8_t>* zero_points(int slots) {
    return reinterpret_cast<RowValues<std::uint8_t>*>(scales() + slots);
  }

  TileCodes<kBits> codes;
};

// `scale * code + offset`: `q4_1` and `q5_1`.
template <int kBits>
struct AffineTile {
  TileCodes<kBits> codes;
  RowValues<Half> scales[4];
  RowValues<Half> offsets[4];
};

// `scale * multiplier * code - min_scale * min`: `q4_k` and `q5_k`.
template <int kBits>
struct KQuantTile {
  TileCodes<kBits> codes;
  RowValues<Half> scale;
  RowValues<Half> min_scale;
  RowValues<std::uint8_t> multipliers[4];
  RowValues<std::uint8_t> mins[4];
};

// `scale * multiplier * (code - 32)`.
struct Q6KTile {
  TileCodes<6> codes;
  RowValues<Half> scale;
  RowValues<std::int8_t> multipliers[8];
};

// The values of the codes of `iq4_nl` and `iq4_xs`: int8, eight to a word with the first lowest.
inline constexpr std::uint64_t kNonLinearLow = 0xf6eaddcfbfad9881;
inline constexpr std::uint64_t kNonLinearHigh = 0x7159453526190d01;

// `scale * value of the code`.
struct Iq4NlTile {
  TileCodes<4> codes;
  RowValues<Half> scales[4];
};

// `scale * multiplier * value of the code`.
struct Iq4XsTile {
  TileCodes<4> codes;
  RowValues<Half> scale;
  RowValues<std::int8_t> multipliers[4];
};

// `fp4 * 2^(exponent - 127)`.
struct MxFp4Tile {
  Fp4Plane codes;
  RowValues<std::uint8_t> exponents[4];
};

// `fp4 * scale * row_scale`. The trailer holds an fp32 `row_scale` for each row of the matrix.
struct NvFp4Tile {
  Fp4Plane codes;
  RowValues<Float8E4M3> scales[8];
};

// `fp8 * row_scale`, with the same trailer.
struct Fp8Tile {
  TileCodes<8> codes;
};

// `fp8 * scale`.
struct Fp8BlockTile {
  TileCodes<8> codes;
  RowValues<float> scale;
};

}  // namespace infini::ops
