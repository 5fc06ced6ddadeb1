#pragma once

// Where the checkpoints of GPTQ, AWQ, compressed-tensors and the float formats keep a weight.
//
// A reader fills tiles from one kind of source, a run of a row at a time. It names its `Tile`, and
// its `Read` stores the run's scales there and gives its codes. If the layout has row scales, it
// also has `RowScale`.

#include <cstdint>

#include "primitives/product/formats/layouts.h"
#include "primitives/product/matrix_view.h"

namespace infini::ops {

// The tensors of a weight as it is stored, each turned so that its rows run along the weight's. A
// group is an expert, and a stride of 0 repeats a scale.
struct Checkpoint {
  // `kFloats` is a weight that is not quantized yet.
  enum class Source : std::int8_t { kPlain, kGptq, kGptqV2, kAwq, kGguf, kFloats };

  // The rows that share an fp8 scale, if `has_row_blocks`.
  static constexpr int kRowBlock = 128;

  Source source = Source::kPlain;
  DataType weight_dtype = DataType::kInt32;
  DataType scale_dtype = DataType::kFloat16;
  bool has_row_blocks = false;
  MatrixView weight;
  MatrixView scales;
  MatrixView zero_points;
  MatrixView global_scales;
  MatrixView column_groups;  // `g_idx`, as one row. Without it, groups are adjacent columns.
};

// No run has two scales.
inline constexpr int kPackedRun = 16;
using RunCodes = int[kPackedRun];

// What every reader is made of.
struct StoredMatrix {
  const Checkpoint& stored;
  int64_t expert;
  const std::uint8_t* packed;

  template <typename T>
  INFINI_OPS_HOST_DEVICE T Load(const MatrixView& view, int row, int64_t column) const {
    return *view.At<const T>(expert, row, column);
  }
};

// Codes and zero points are fields of `kBits` in int32 words, the lowest first.
template <int kBits>
struct IntegerReader : StoredMatrix {
  using Tile = IntegerTile<kBits>;
  static constexpr int kPerWord = 32 / kBits;

  INFINI_OPS_HOST_DEVICE void Read(const TilePlace& place, Tile& tile, RunCodes& codes) const {
    const PackedFormat& format = place.format;
    const int row = place.row, slot = place.Slot(), group = place.column / format.group_size;
    place.Of(tile.scales()[slot]) = Load<std::uint16_t>(stored.scales, row, group);
    if (format.has_zero_points) {
      const int excess = stored.source == Checkpoint::Source::kGptq ? 1 : 0;
      place.Of(tile.zero_points(format.scale_slots)[slot]) =
          static_cast<std::uint8_t>((AlongRows(stored.zero_points, row, group) + excess) & kMask);
    }
    for (int i = 0; i < kPackedRun; ++i) {
      const int column = format.ColumnAt(packed, place.column + i);
      codes[i] = stored.source == Checkpoint::Source::kAwq ? AlongRows(stored.weight, row, column)
                                                           : AlongColumns(row, column);
    }
  }

 private:
  static constexpr int kMask = (1 << kBits) - 1;

  INFINI_OPS_HOST_DEVICE int AlongColumns(int row, unsigned column) const {
    const auto word = Load<std::int32_t>(stored.weight, row, column / kPerWord);
    return word >> (column % kPerWord * kBits) & kMask;
  }

  // In AWQ, the even rows fill the low half of a word, and the odd ones the high half.
  INFINI_OPS_HOST_DEVICE int AlongRows(const MatrixView& words, int row, int column) const {
    int field = row % kPerWord;
    if (stored.source == Checkpoint::Source::kAwq) field = field / 2 + field % 2 * (kPerWord / 2);
    return Load<std::int32_t>(words, row / kPerWord, column) >> (field * kBits) & kMask;
  }
};

// Two codes to a byte, the even column low.
template <typename Fp4Tile>
struct Fp4Reader : StoredMatrix {
  using Tile = Fp4Tile;

  INFINI_OPS_HOST_DEVICE void Read(const TilePlace& place, Tile& tile, RunCodes& codes) const {
    if constexpr (std::is_same_v<Tile, MxFp4Tile>) {
      place.OfShare(tile.exponents) =
          Load<std::uint8_t>(stored.scales, place.row, place.column / 32);
    } else {
      place.OfShare(tile.scales) = Load<Float8E4M3>(stored.scales, place.row, place.column / 16);
    }
    for (int i = 0; i < kPackedRun; i += 2) {
      const int pair = Load<std::uint8_t>(stored.weight, place.row, (place.column + i) / 2);
      codes[i] = pair & 15;
      codes[i + 1] = pair >> 4;
    }
  }

  INFINI_OPS_HOST_DEVICE float RowScale(int row) const {
    return Load<float>(stored.global_scales, row, 0);
  }
};

template <typename ByteTile>
struct Fp8Reader : StoredMatrix {
  using Tile = ByteTile;

  INFINI_OPS_HOST_DEVICE void Read(const TilePlace& place, Tile& tile, RunCodes& codes) const {
    if constexpr (!kHasRowScales<Tile>) {
      place.Of(tile.scale) = Scale(place.row, place.column / kTileColumns);
    }
    for (int i = 0; i < kPackedRun; ++i) {
      const int column = place.column + i;
      codes[i] = column < place.format.k ? Load<std::uint8_t>(stored.weight, place.row, column) : 0;
    }
  }

  INFINI_OPS_HOST_DEVICE float RowScale(int row) const { return Scale(row, 0); }

 private:
  INFINI_OPS_HOST_DEVICE float Scale(int row, int group) const {
    const MatrixView& scales = stored.scales;
    if (stored.has_row_blocks) row /= Checkpoint::kRowBlock;
    if (stored.scale_dtype == DataType::kUInt8) {
      return E8M0Value(Load<std::uint8_t>(scales, row, group));
    }
    return LoadFloat(scales.data, stored.scale_dtype, scales.Offset(expert, row, group));
  }
};

}  // namespace infini::ops
