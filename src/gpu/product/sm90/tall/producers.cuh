#pragma once

// The tall product's three producers: of the factors, of fp8's scales, and of the columns' terms.

#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/product/sm90/tall/problem.cuh"

namespace infini::ops::gpu::tall {

// Copies one factor's lines of a tile.
class LineLoader {
 public:
  __device__ __forceinline__ LineLoader(const LineMaps& maps, const MatrixView& view, int group,
                                        int lines, int most_lines)
      : map_(lines <= maps.few_lines ? maps.few : maps.whole),
        lines_(lines <= maps.few_lines ? maps.few_lines : most_lines),
        group_(view.group_stride == 0 ? 0 : group) {}

  __device__ __forceinline__ int bytes() const { return lines_ * kSwizzleBytes; }

  __device__ __forceinline__ void Prefetch(int term, int line) const {
    TmaPrefetch(map_, term, line, group_);
  }

  __device__ __forceinline__ void Load(const void* shared, Mbarrier& full, int term,
                                       int line) const {
    TmaLoad(SharedAddress(shared), map_, full, term, line, group_, CachePolicy::kEvictNormal);
  }

  __device__ __forceinline__ void LoadToBoth(const void* shared, Mbarrier& full, int term,
                                             int line) const {
    TmaLoadMulticast(SharedAddress(shared), map_, full, 0b11, term, line, group_,
                     CachePolicy::kEvictNormal);
  }

 private:
  const CUtensorMap& map_;
  int lines_;
  int group_;
};

// Brings the start of a first tile's factors to L2. The tiles that need the same lines share the
// work.
template <typename Shape>
__device__ __forceinline__ void PrefetchFactors(const Problem& problem, const Tile& tile) {
  // Of weights, for each block. Twice as much delays the first copies by 0.5 us on an H100.
  constexpr int kKTiles = (32 << 10) / (Shape::kColumns * kSwizzleBytes);
  if (problem.args.groups.is_ragged) return;
  const auto term = [&](int k_tile) { return (tile.first_k_tile + k_tile) * Shape::kDepth; };
  const LineLoader a(problem.a, problem.args.a, tile.group, tile.rows, kTileRows);
  const int across = tile.column / Shape::kColumns;
  if (tile.rows > 0 && across < min(Shared<Shape>::kStages, tile.k_tiles)) {
    a.Prefetch(term(across), tile.row);
  }
  const LineLoader b(problem.b, problem.args.b, tile.group, tile.columns, Shape::kColumns);
  const int height = min(Tile::kBandTiles, problem.plan.steps_down * problem.plan.cluster.tiles);
  const int end = min(kKTiles * min(height, 2), tile.k_tiles);
#pragma unroll 1
  for (int i = tile.row / kTileRows % height; i < end; i += height) {
    b.Prefetch(term(i), tile.column);
  }
}

// One thread. Two blocks that need the same weights take turns to copy a k-tile to both.
template <typename Shape>
__device__ __forceinline__ void ProduceFactors(const Problem& problem, Shared<Shape>& shared) {
  constexpr int kStages = Shared<Shape>::kStages, kHalves = Shape::kIsGated ? 2 : 1;
  const bool multicasts = !Shape::kIsGated && problem.plan.cluster.multicasts();
  RingCursor cursor;
  const auto load = [&](const Tile& tile) {
    const LineLoader a(problem.a, problem.args.a, tile.group, tile.rows, kTileRows);
    const LineLoader b(problem.b, problem.args.b, tile.group, tile.columns, Shape::kOutColumns);
    const int bytes = (tile.rows > 0 ? a.bytes() : 0) + kHalves * b.bytes();
#pragma unroll 1
    for (int i = 0; i < tile.k_tiles; ++i, cursor.Advance(kStages)) {
      const int term = (tile.first_k_tile + i) * Shape::kDepth;
      auto& stage = shared.stages[cursor.stage];
      Mbarrier& full = shared.ring.full[cursor.stage];
      shared.ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
      full.ArriveExpectTx(bytes);
      if (!multicasts) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          b.Load(stage.b.rows[0][half * Shape::kOutColumns], full, term,
                 tile.column + half * problem.columns);
        }
      } else if (i % 2 == static_cast<int>(ClusterRank())) {
        b.LoadToBoth(&stage.b, full, term, tile.column);
      }
      if (tile.rows > 0) a.Load(&stage.a, full, term, tile.row);
    }
  };
  ForEachTile(problem, Shape::kOutColumns, load, [&](const Tile& tile) {
    if constexpr (!Shape::kIsGated) PrefetchFactors<Shape>(problem, tile);
  });
  // The block must stay until the other's consumers have made their last arrivals here.
  for (int i = 0; multicasts && i < kStages; ++i, cursor.Advance(kStages)) {
    shared.ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
  }
}

// Keeps `value` in registers. The compiler would work it out again from the parameters each time.
__device__ __forceinline__ std::int64_t Held(std::int64_t value) {
  return __shfl_sync(0xffffffff, value, 0);
}

// One warp, since TMA could follow neither every stride nor a ragged group's first row. A narrow
// tile leaves it under 400 cycles for a k-tile, so the loop does little but copy.
template <typename Shape>
__device__ __forceinline__ void ProduceScales(const Problem& problem, Shared<Shape>& shared) {
  static_assert(FactorScales::kBlock == Shape::kDepth);
  // A lane copies every 32nd scale.
  constexpr int kRuns = Shape::kColumns / Shape::kScaleColumns;
  constexpr int kCopiesOfA = kTileRows / 32, kCopiesOfB = (kRuns + 31) / 32;
  const FactorScales &a = problem.args.a.scales, &b = problem.args.b.scales;
  const std::int64_t a_stride = Held(a.depth_stride), b_stride = Held(b.depth_stride);
  const int lane = Lane();
  const bool copies_b = !problem.has_column_scales && lane < kRuns;
  RingCursor cursor;
  ScaleCursor<Shape> own;
  ForEachTile(problem, Shape::kColumns, [&](const Tile& tile) {
    const int term = tile.first_k_tile * Shape::kDepth,
              last_row = static_cast<int>(problem.args.m) - 1;
    const float *of_a[kCopiesOfA], *of_b[kCopiesOfB];
#pragma unroll
    for (int j = 0; j < kCopiesOfA; ++j) {
      of_a[j] = a.AddressOf(0, min(tile.row + j * 32 + lane, last_row), term);
    }
#pragma unroll
    for (int j = 0; j < kCopiesOfB; ++j) {
      const int column = tile.column + (j * 32 + lane) * Shape::kScaleColumns;
      of_b[j] = b.AddressOf(tile.group, min(column, problem.columns - 1), term);
    }
#pragma unroll 1
    for (int i = 0; i < tile.k_tiles; ++i, ++own.k_tiles, cursor.Advance(Shared<Shape>::kStages)) {
      auto& scales = shared.scales[own.stage()];
      if (own.starts_half()) shared.scales_empty[own.half()].Wait(own.parity() ^ 1);
      shared.ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
#pragma unroll
      for (int j = 0; j < kCopiesOfA; ++j) {
        CpAsync4(SharedAddress(&scales.a[j * 32 + lane]), of_a[j]);
        of_a[j] += a_stride;
      }
#pragma unroll
      for (int j = 0; j < kCopiesOfB; ++j) {
        if (copies_b) CpAsync4(SharedAddress(scales.b + j * 32 + lane), of_b[j]);
        of_b[j] += b_stride;
      }
      shared.ring.full[cursor.stage].ArriveAfterCpAsync();
    }
  });
  CpAsyncCommit();
  CpAsyncWait<0>();
}

// One warp, which has all the time that a tile's sum takes.
template <typename Shape>
__device__ __forceinline__ void ProduceColumnTerms(const Problem& problem, Shared<Shape>& shared) {
  const Product::Args& args = problem.args;
  uint32_t parity = 1;
  ForEachTile(problem, Shape::kColumns, [&](const Tile& tile) {
    if (tile.k_tiles == 0) return;
    shared.columns_empty.Wait(parity);
    parity ^= 1;
#pragma unroll 1
    for (int i = Lane(); i < tile.columns; i += 32) {
      ColumnTerms terms{1, 0};
      if (problem.has_column_scales) terms.scale = args.b.scales.At(tile.group, tile.column + i);
      if (args.epilogue.addend.data != nullptr) {
        const auto bits = *args.epilogue.addend.At<const uint16_t>(tile.group, 0, tile.column + i);
        terms.bias =
            args.dtype == DataType::kFloat16 ? ToFloat(Half{bits}) : ToFloat(BFloat16{bits});
      }
      shared.columns[i] = terms;
    }
    shared.columns_full.Arrive();
  });
}

}  // namespace infini::ops::gpu::tall
