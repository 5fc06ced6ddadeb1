// Runs a method over all tiles of a product, on all threads.

#pragma once

#include <cstdint>

#include "cpu/base/parallel.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/product/epilogue.h"
#include "cpu/product/method.h"
#include "primitives/product/product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// A gated product has two parts, the gate's columns and the up's, whose tiles are summed one after
// the other and finished together. Any other product has one.
class TiledRun {
 public:
  TiledRun(const Method& method, const Product::Args& args, RowWriter write)
      : method_(method), args_(args), write_(write) {}

  void Run() const {
    RequireValidIndices(args_);
    const int64_t row_tiles = args_.groups.CountTiles(args_.m, tiling_.tile_m);
    ParallelForDynamic(row_tiles * tiling_.n_tiles, tiling_.tiles_per_task,
                       [&](int64_t begin, int64_t end) {
                         const Scratch<float> sums(parts_ * part_size_);
                         const Scratch<float> strip(parts_ * kLanes * strip_stride_);
                         for (int64_t tile = begin; tile < end; ++tile) {
                           RunTile(args_.groups.Tile(tile % row_tiles, args_.m, tiling_.tile_m),
                                   tile / row_tiles * tiling_.tile_n, sums.data(), strip.data());
                         }
                       });
  }

 private:
  // An odd number of vectors keeps the rows of sums out of each other's cache sets.
  static int64_t Padded(int64_t size) { return (CeilDiv<int64_t>(size, kLanes) | 1) * kLanes; }

  Tiling Choose() const {
    TileLimits limits = method_.limits;
    limits.max_area /= parts_;
    const int64_t batch = args_.groups.is_ragged ? 1 : args_.groups.count;
    return ChooseTiling({batch, args_.m, args_.OutColumns(), args_.k * parts_}, limits);
  }

  void RunTile(const RowTile& tile, int64_t column, float* sums, float* strip) const {
    if (tile.rows == 0) return;
    const int64_t columns = Lesser(tiling_.tile_n, args_.OutColumns() - column);
    if (tile.is_padding) return WriteZeros(args_, tile, column, columns);
    Multiply(tile, column, columns, sums);
    for (int64_t i = 0; i < tile.rows; ++i) {
      RowOfSums row{.group = tile.group,
                    .row = tile.first_row + i,
                    .column = column,
                    .count = columns,
                    .sums = sums + i * stride_,
                    .part_stride = part_size_};
      if (method_.swapped) {
        row.sums = strip + i % kLanes * strip_stride_;
        row.part_stride = kLanes * strip_stride_;
        for (int part = 0; part < parts_ && i % kLanes == 0; ++part) {
          TransposeWords(sums + part * part_size_ + i, stride_, columns, kLanes,
                         strip + part * row.part_stride, strip_stride_);
        }
      }
      write_(args_, row);
    }
  }

  void Multiply(const RowTile& tile, int64_t column, int64_t columns, float* sums) const {
    if (args_.k == 0) __builtin_memset(sums, 0, parts_ * part_size_ * sizeof(float));
    for (int part = 0; part < parts_ && args_.k > 0; ++part) {
      const int64_t step = args_.GateStep();
      const LineSource of_a{args_.RowsOfA(), tile.group, tile.first_row, 1};
      const LineSource of_b{args_.ColumnsOfB(), tile.group, column * step + part * args_.UpOffset(),
                            step};
      const Factor a = of_a.Take(tile.rows), b = of_b.Take(columns);
      method_.multiply(method_.swapped ? b : a, method_.swapped ? a : b, args_.k,
                       sums + part * part_size_, stride_);
    }
  }

  const Method method_;
  const Product::Args& args_;
  const RowWriter write_;
  const int64_t parts_ = args_.epilogue.is_gated ? 2 : 1;
  const Tiling tiling_ = Choose();
  // In floats. A swapped method's sums pass through a strip of `kLanes` rows, which transposes
  // them.
  const int64_t stride_ = Padded(method_.swapped ? tiling_.tile_m : tiling_.tile_n);
  const int64_t part_size_ = stride_ * (method_.swapped ? Padded(tiling_.tile_n) : tiling_.tile_m);
  const int64_t strip_stride_ = method_.swapped ? Padded(tiling_.tile_n) : 0;
};

inline void RunProduct(const Method& method, const Product::Args& args) {
  TiledRun(method, args, RowWriterFor(args)).Run();
}

// What a kernel supports by ending in `RunProduct`.
inline constexpr Features kDrivenFeatures(kTiledGroups, kGateActivations,
                                          Product::Feature::kInterleavedGate,
                                          Product::Feature::kFloat32Output);

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
