// Runs methods over all tiles of a product, on all threads.

#pragma once

#include <algorithm>
#include <cstdint>
#include <new>

#include "cpu/base/parallel.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/product/epilogue.h"
#include "cpu/product/method.h"
#include "primitives/product/product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// One method on tiles of one size. A product whose gate and up columns are its two halves has two
// parts, whose tiles are summed one after the other and finished together. Any other has one.
class TiledRun {
 public:
  // With tiles for `batch` matrices of `rows` rows, shared among `threads`.
  TiledRun(const Method& method, const Product::Args& args, int64_t batch, int64_t rows,
           int64_t threads)
      : method_(method), args_(args), tiling_(Choose(batch, rows, threads)) {}

  const Tiling& tiling() const { return tiling_; }

  void RunTile(const RowTile& tile, int64_t column_tile) const {
    const Scratch<float> sums(parts_ * part_size_);
    const Scratch<float> strip(parts_ * kLanes * strip_stride_);
    const int64_t column = column_tile * tiling_.tile_n;
    const int64_t columns = Lesser(tiling_.tile_n, columns_ - column);
    Multiply(tile, column, columns, sums.data());
    for (int64_t i = 0; i < tile.rows; ++i) {
      RowOfSums row{.group = tile.group,
                    .row = tile.first_row + i,
                    .column = column,
                    .count = columns,
                    .sums = &sums[i * stride_],
                    .part_stride = part_size_};
      if (method_.swapped) {
        row.sums = &strip[i % kLanes * strip_stride_];
        row.part_stride = kLanes * strip_stride_;
        for (int part = 0; part < parts_ && i % kLanes == 0; ++part) {
          TransposeWords(&sums[part * part_size_ + i], stride_, columns, kLanes,
                         &strip[part * row.part_stride], strip_stride_);
        }
      }
      write_(args_, row);
    }
  }

 private:
  // An odd number of vectors keeps the rows of sums out of each other's cache sets.
  static int64_t Padded(int64_t size) { return (CeilDiv<int64_t>(size, kLanes) | 1) * kLanes; }

  Tiling Choose(int64_t batch, int64_t rows, int64_t threads) const {
    TileLimits limits = method_.limits;
    limits.max_area /= parts_;
    return ChooseTiling({batch, rows, columns_, args_.k * parts_}, limits, threads);
  }

  void Multiply(const RowTile& tile, int64_t column, int64_t columns, float* sums) const {
    if (args_.k == 0) __builtin_memset(sums, 0, parts_ * part_size_ * sizeof(float));
    for (int part = 0; part < parts_ && args_.k > 0; ++part) {
      const LineSource of_a{args_.RowsOfA(), tile.group, tile.first_row};
      const LineSource of_b{args_.ColumnsOfB(), tile.group, column + part * columns_};
      const Factor a = of_a.Take(tile.rows), b = of_b.Take(columns);
      method_.multiply(method_.swapped ? b : a, method_.swapped ? a : b, args_.k,
                       sums + part * part_size_, stride_);
    }
  }

  const Method method_;
  const Product::Args& args_;
  const RowWriter write_ = RowWriterFor(args_);
  const int64_t parts_ = args_.epilogue.is_gated && !args_.epilogue.gate.is_interleaved ? 2 : 1;
  const int64_t columns_ = args_.n / parts_;  // Of each part.
  const Tiling tiling_;
  // In floats. A swapped method's sums pass through a strip of `kLanes` rows, which transposes
  // them.
  const int64_t stride_ = Padded(method_.swapped ? tiling_.tile_m : tiling_.tile_n);
  const int64_t part_size_ = stride_ * (method_.swapped ? Padded(tiling_.tile_n) : tiling_.tile_m);
  const int64_t strip_stride_ = method_.swapped ? Padded(tiling_.tile_n) : 0;
};

inline void RunUniformGroups(const Method& method, const Product::Args& args) {
  const TiledRun run(method, args, args.groups.count, args.m, MaxThreads());
  const Tiling& tiling = run.tiling();
  const int64_t row_tiles = args.groups.count * tiling.m_tiles;
  ParallelForDynamic(
      row_tiles * tiling.n_tiles, tiling.tiles_per_task, [&](int64_t begin, int64_t end) {
        for (int64_t tile = begin; tile < end; ++tile) {
          run.RunTile(args.groups.Tile(tile % row_tiles, args.m, tiling.tile_m), tile / row_tiles);
        }
      });
}

// A ragged group, with a method and tiles of its own.
struct GroupRun {
  int64_t EndTile() const { return first_tile + run.tiling().m_tiles * run.tiling().n_tiles; }

  void RunTile(int64_t tile) const {
    const Tiling& tiling = run.tiling();
    const int64_t skipped = (tile - first_tile) % tiling.m_tiles * tiling.tile_m;
    run.RunTile({rows.group, rows.first_row + skipped, Lesser(tiling.tile_m, rows.rows - skipped)},
                (tile - first_tile) / tiling.m_tiles);
  }

  RowTile rows;
  int64_t first_tile;  // Counting those of all groups.
  TiledRun run;
};

// The tiles of all groups are dealt in one parallel region.
template <typename ChooseMethod>
void RunRaggedGroups(const ChooseMethod& choose, const Product::Args& args) {
  const Scratch<RowTile> groups(args.groups.count);
  const int64_t count = ListGroups(args.groups, args.m, groups.data());
  const int64_t used_rows = args.groups.End(args.groups.count - 1, args.m);
  WriteZeros(args, used_rows);

  const Scratch<GroupRun> runs(count);
  Product::Args of_group = args;
  int64_t tiles = 0, tiles_per_task = kNoLimit;
  for (int64_t i = 0; i < count; ++i) {
    of_group.m = groups[i].rows;
    const TiledRun run(choose(of_group), args, 1, of_group.m, PartsOfGroup(of_group.m, used_rows));
    tiles = (new (&runs[i]) GroupRun{groups[i], tiles, run})->EndTile();
    tiles_per_task = Lesser(tiles_per_task, run.tiling().tiles_per_task);
  }
  ParallelForDynamic(tiles, tiles_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const auto is_before = [&](const GroupRun& run) { return run.EndTile() <= tile; };
      std::partition_point(runs.data(), runs.data() + count, is_before)->RunTile(tile);
    }
  });
}

// `choose(args)` gives the method. Ragged groups ask it one by one, each with its rows as `m`.
template <typename ChooseMethod>
void RunProduct(const ChooseMethod& choose, const Product::Args& args) {
  RequireValidIndices(args);
  if (args.groups.is_ragged) return RunRaggedGroups(choose, args);
  RunUniformGroups(choose(args), args);
}

// What a kernel supports by ending in `RunProduct`.
inline constexpr Features kDrivenFeatures(kTiledGroups, kGateActivations,
                                          Product::Feature::kInterleavedGate,
                                          Product::Feature::kFloat32Output,
                                          Product::Feature::kFloat32Addend);

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
