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

// How many of `rows` lie in vector `part` of a tile.
inline int LanesOf(int rows, int part) { return std::clamp(rows - part * kLanes, 0, kLanes); }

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
  StateTile(TileColumn* columns, int width) : columns_(columns), width_(width) {}

  void Clear() const { std::fill_n(columns_, width_, TileColumn{}); }

  template <typename State>
  void Read(const StoredRows<State> rows) const {
    for (int part = 0; part < kTileVectors; ++part) {
      const int row = part * kLanes, height = LanesOf(rows.count, part);
      int column = 0;
      for (const int end = SquaredWidth(rows, height); column < end; column += kLanes) {
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = Load(rows.At(row + i, column));
        Transpose(square);
        TileColumn* const columns = columns_ + column;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) columns[i].vectors[part] = square[i];
      }
      for (; column < width_; ++column) {
        columns_[column].vectors[part] = LoadStrided(rows.At(row, column), rows.row_stride, height);
      }
    }
  }

  template <typename State>
  void Write(const StoredRows<State> rows) const {
    for (int part = 0; part < kTileVectors; ++part) {
      const int row = part * kLanes, height = LanesOf(rows.count, part);
      int column = 0;
      for (const int end = SquaredWidth(rows, height); column < end; column += kLanes) {
        Vector square[kLanes];
        const TileColumn* const columns = columns_ + column;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = columns[i].vectors[part];
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) Store(rows.At(row + i, column), square[i]);
      }
      for (; column < width_; ++column) {
        StoreStrided(rows.At(row, column), rows.row_stride, columns_[column].vectors[part], height);
      }
    }
  }

  // `M @ key`.
  INFINI_OPS_SIMD_INLINE TileColumn Recall(const float* key) const {
    TileColumn sums{};
    for (int column = 0; column < width_; ++column) {
#pragma GCC unroll 4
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
  // How many columns of `height` rows can be transposed a square at a time.
  template <typename State>
  int SquaredWidth(const StoredRows<State>& rows, int height) const {
    return rows.column_stride == 1 && height == kLanes ? width_ / kLanes * kLanes : 0;
  }

  TileColumn* columns_;
  int width_;
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
