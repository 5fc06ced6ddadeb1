// Runs a method over all tiles of a product, on all threads.

#pragma once

#include <cstdint>

#include "cpu/base/parallel.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/product/method.h"
#include "primitives/product/matrix_product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// The finished sums of `count` adjacent outputs.
struct RowOfSums {
  int64_t batch;
  int64_t row;
  int64_t column;
  int64_t count;
  const float* sums;
  int64_t part_stride;  // From `sums` to those of the next part of `b`.
};

// Calls `write(RowOfSums)` until every output of `a @ b` has been given once. `b` holds `kParts`
// matrices of `shape.n` columns side by side, whose sums are given together.
template <typename T, int kParts, typename Write>
void RunProduct(const Method& method, const ProductShape& shape, const MatrixView& a,
                const MatrixView& b, const Write& write) {
  TileLimits limits = method.limits;
  limits.max_area /= kParts;
  const Tiling tiling = ChooseTiling({shape.batch, shape.m, shape.n, shape.k * kParts}, limits);
  // An odd number of vectors keeps the rows of sums out of each other's cache sets.
  const auto pad = [](int64_t size) { return (CeilDiv<int64_t>(size, kLanes) | 1) * kLanes; };
  const int64_t stride = pad(method.swapped ? tiling.tile_m : tiling.tile_n);
  const int64_t part_size = stride * (method.swapped ? pad(tiling.tile_n) : tiling.tile_m);
  const int64_t strip_stride = method.swapped ? pad(tiling.tile_n) : 0;

  const auto run_tile = [&](int64_t batch, int64_t row, int64_t column, float* sums, float* strip) {
    const int64_t m = Lesser(tiling.tile_m, shape.m - row);
    const int64_t n = Lesser(tiling.tile_n, shape.n - column);
    if (shape.k == 0) __builtin_memset(sums, 0, kParts * part_size * sizeof(float));
    for (int part = 0; part < kParts && shape.k > 0; ++part) {
      const Factor rows{a.At<T>(batch, row, 0), m, a.row_stride, a.column_stride};
      const Factor columns{b.At<T>(batch, 0, part * shape.n + column), n, b.column_stride,
                           b.row_stride};
      method.multiply(method.swapped ? columns : rows, method.swapped ? rows : columns, shape.k,
                      sums + part * part_size, stride);
    }
    for (int64_t i = 0; i < m; ++i) {
      RowOfSums finished{batch, row + i, column, n, sums + i * stride, part_size};
      if (method.swapped) {
        finished.sums = strip + i % kLanes * strip_stride;
        finished.part_stride = kLanes * strip_stride;
        for (int part = 0; part < kParts && i % kLanes == 0; ++part) {
          TransposeWords(sums + part * part_size + i, stride, n, kLanes,
                         strip + part * finished.part_stride, strip_stride);
        }
      }
      write(finished);
    }
  };

  const int64_t tiles_per_matrix = tiling.m_tiles * tiling.n_tiles;
  ParallelForDynamic(shape.batch * tiles_per_matrix, tiling.tiles_per_task,
                     [&](int64_t begin, int64_t end) {
                       const Scratch<float> sums(kParts * part_size);
                       const Scratch<float> strip(kParts * kLanes * strip_stride);
                       for (int64_t tile = begin; tile < end; ++tile) {
                         run_tile(tile / tiles_per_matrix, tile % tiling.m_tiles * tiling.tile_m,
                                  tile % tiles_per_matrix / tiling.m_tiles * tiling.tile_n,
                                  sums.data(), strip.data());
                       }
                     });
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
