// The rows of a delta rule's state do not depend on each other. A tile holds some of them in fp32,
// transposed, so that a lane is a row and nothing is summed across lanes.

#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/base/simd.h"
#include "cpu/base/simd/transpose.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// With two vectors, the four sums of `StateTile::Advance` hide the latency of an FMA.
inline constexpr int kTileVectors = 2;
inline constexpr int kTileRows = kTileVectors * kLanes;

// One number for each row of a tile.
struct TileColumn {
  Vector vectors[kTileVectors];
};

// The rows of a tile as they lie in the pool of states.
template <typename State>
struct StoredRows {
  State* At(int row, int column) const { return data + row * row_stride + column * column_stride; }

  State* data;
  int64_t row_stride, column_stride;
  int count;
};

class StateTile {
 public:
  // `columns` has room for `width`, rounded up to a multiple of `kLanes`.
  StateTile(TileColumn* columns, int width) : columns_(columns), width_(width) {}

  void Clear() const { std::fill_n(columns_, width_, TileColumn{}); }

  template <typename State>
  void Read(const StoredRows<State>& rows) const {
    ForEachSquare(rows.count, [&](int part, int row, int height, int column, int width) {
      Vector square[kLanes] = {};
      if (rows.column_stride == 1) {
#pragma GCC unroll 16
        for (int i = 0; i < height; ++i) square[i] = LoadPartial(rows.At(row + i, column), width);
        Transpose(square);
      } else {
        for (int i = 0; i < width; ++i) {
          square[i] = LoadStrided(rows.At(row, column + i), rows.row_stride, height);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) columns_[column + i].vectors[part] = square[i];
    });
  }

  template <typename State>
  void Write(const StoredRows<State>& rows) const {
    ForEachSquare(rows.count, [&](int part, int row, int height, int column, int width) {
      Vector square[kLanes] = {};
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) square[i] = columns_[column + i].vectors[part];
      if (rows.column_stride == 1) {
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < height; ++i) StorePartial(rows.At(row + i, column), square[i], width);
      } else {
        for (int i = 0; i < width; ++i) {
          StoreStrided(rows.At(row, column + i), rows.row_stride, square[i], height);
        }
      }
    });
  }

  // `M @ key`.
  TileColumn Recall(const float* key) const {
    TileColumn sums{};
    for (int column = 0; column < width_; ++column) {
      for (int part = 0; part < kTileVectors; ++part) {
        sums.vectors[part] =
            Fma(columns_[column].vectors[part], Broadcast(key[column]), sums.vectors[part]);
      }
    }
    return sums;
  }

  struct Products {
    TileColumn with_query, with_next_key;
  };

  // `M = decay * M + outer(update, key)`, and in the same pass its products with two vectors.
  INFINI_OPS_SIMD_INLINE Products Advance(float decay, TileColumn update, const float* key,
                                          const float* query, const float* next_key) const {
    Products sums{};
    TileColumn* const columns = columns_;
    for (int column = 0, width = width_; column < width; ++column) {
      const Vector k = Broadcast(key[column]), q = Broadcast(query[column]);
      const Vector next = Broadcast(next_key[column]);
#pragma GCC unroll 4
      for (int part = 0; part < kTileVectors; ++part) {
        const Vector m = Fma(update.vectors[part], k, decay * columns[column].vectors[part]);
        columns[column].vectors[part] = m;
        sums.with_query.vectors[part] = Fma(m, q, sums.with_query.vectors[part]);
        sums.with_next_key.vectors[part] = Fma(m, next, sums.with_next_key.vectors[part]);
      }
    }
    return sums;
  }

 private:
  // Calls `body(part, row, height, column, width)` for each square of `kLanes` rows and columns.
  // The sizes of whole ones are constants there.
  template <typename Body>
  [[gnu::flatten]] void ForEachSquare(int rows, const Body& body) const {
    for (int part = 0; part < kTileVectors; ++part) {
      const int row = part * kLanes, height = std::clamp(rows - row, 0, kLanes);
      for (int column = 0; column < width_; column += kLanes) {
        const int width = std::min(width_ - column, kLanes);
        if (height == kLanes && width == kLanes) {
          body(part, row, kLanes, column, kLanes);
        } else {
          body(part, row, height, column, width);
        }
      }
    }
  }

  TileColumn* columns_;
  int width_;
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
