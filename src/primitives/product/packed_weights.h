#pragma once

// The primitives that write and read packed weights outside a product.

#include <cstdint>
#include <string_view>

#include "core/strided.h"
#include "infini/ops/tensor.h"
#include "primitives/product/formats/checkpoint.h"

namespace infini::ops {

// A packed matrix for each expert, or just one.
struct PackedMatrices {
  void* data = nullptr;
  int64_t count = 1;
  int64_t stride_bytes = 0;
  PackedFormat format;

  INFINI_OPS_HOST_DEVICE std::uint8_t* operator[](int64_t expert) const {
    return static_cast<std::uint8_t*>(data) + expert * stride_bytes;
  }
};

// From a checkpoint's tensors, or from floats, to the packed layout. It writes every byte of
// `packed`, in three steps: zeros under the tag, the order of a permuted matrix's columns, and then
// the tiles.
struct RepackWeights {
  static constexpr std::string_view kName = "repack_weights";

  // Rows `r` and `r + 8` of a tile share their words, so one thread packs both.
  static constexpr int kRowPairs = kTileRows / 2;

  struct Args {
    Checkpoint checkpoint;
    PackedMatrices packed;
    int64_t matrix_bytes = 0;  // A multiple of `kPackedAlignment`.

    // The columns that one thread packs: whole tiles, and whole groups if it chooses their scales.
    int SpanColumns() const;

    // The trailer of a permuted matrix.
    INFINI_OPS_HOST_DEVICE std::int32_t* SortedColumns(int64_t expert) const {
      return reinterpret_cast<std::int32_t*>(packed[expert] + packed.format.TrailerOffset());
    }

    INFINI_OPS_HOST_DEVICE int GroupOfColumn(int64_t expert, int column) const {
      const MatrixView& groups = checkpoint.column_groups;
      if (groups.data == nullptr) return column / packed.format.group_size;
      return *groups.At<const std::int32_t>(expert, 0, column);
    }

    // Where the column goes that comes after `rank` others of its group, or -1 if that is full.
    INFINI_OPS_HOST_DEVICE int SortedPosition(int group, int rank) const {
      const int first = group * packed.format.group_size;
      return rank < packed.format.group_size && rank < packed.format.k - first ? first + rank : -1;
    }

    // Packs up to `columns` columns of one pair of a strip's rows.
    template <typename Reader>
    INFINI_OPS_HOST_DEVICE void PackSpan(int64_t expert, int strip, int pair, int first_column,
                                         int columns) const {
      using Tile = typename Reader::Tile;
      const PackedFormat& format = packed.format;
      std::uint8_t* const matrix = packed[expert];
      const int end = columns < format.k - first_column ? first_column + columns : format.k;
      for (int tile_row = pair; tile_row < kTileRows; tile_row += kRowPairs) {
        const int row = strip * kTileRows + tile_row;
        if (row >= format.n) return;
        Reader reader{StoredMatrix{checkpoint, expert, matrix}};
        for (TilePlace place{format, row, first_column}; place.column < end;
             place.column += kPackedRun) {
          Tile& tile = *reinterpret_cast<Tile*>(matrix + place.TileOffset());
          RunCodes codes;
          reader.Read(place, tile, codes);
          place.WriteRun(tile.codes, codes);
        }
        if constexpr (kHasRowScales<Tile>) {
          auto* const row_scales = reinterpret_cast<float*>(matrix + format.TrailerOffset());
          if (first_column == 0) row_scales[row] = reader.RowScale(row);
        }
      }
    }
  };
};

inline Features FeaturesOf(const RepackWeights::Args& args) {
  return Features(args.packed.format.layout);
}

// `out[..., :]` is a row of the weights, rounded to the dtype: the one that `indices` names, or
// else each row of each matrix in turn.
struct DecodeRows {
  static constexpr std::string_view kName = "decode_rows";

  // The tensors of `Args::Rows`.
  enum Operand : std::int8_t { kOut, kIndices };

  struct Args {
    PackedMatrices packed;
    const Tensor* indices;
    const Tensor& out;

    StridedSpace<2> Rows() const {
      return StridedSpace<2>::Rows({&out, indices != nullptr ? indices : &out});
    }
  };
};

inline Features FeaturesOf(const DecodeRows::Args& args) {
  return Features(args.packed.format.layout, args.out.dtype());
}

// Throws unless `matrix`, which is in host memory and belongs to `name`, has the tag of `format`.
void RequireOwnTag(std::string_view name, const PackedFormat& format, const void* matrix,
                   int64_t expert);
void RequireOwnTags(const PackedMatrices& packed);

}  // namespace infini::ops
