#pragma once

// What fills the ragged product's ring: one warp for TMA and fp8's scales, and two that gather.

#include <cstdint>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/product/sm90/tall/ragged/problem.cuh"

namespace infini::ops::gpu::tall::ragged {

// A lane's share of copying the scales of each k-tile.
template <typename Shape>
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const Problem& problem, Shared<Shape>& shared)
      : problem_(problem), shared_(shared) {}

  __device__ __forceinline__ void Begin(const QueuedTile<Shape>& queued) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      of_a_[i] = problem_.args.a.scales.AddressOf(0, queued.sources[32 * i + Lane()]);
    }
    const int line = problem_.LineOf(queued.tile, Lane() % kBoxes * kBoxLines);
    of_b_ = problem_.args.b.scales.AddressOf(queued.tile.group, line);
  }

  __device__ __forceinline__ void LoadNext(Mbarrier& full) {
    static_assert(FactorScales::kBlock == Shape::kDepth);
    auto& scales = shared_.scales[cursor_.stage()];
    if (cursor_.starts_half()) shared_.scales_empty[cursor_.half()].Wait(cursor_.parity() ^ 1);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      CpAsync4(SharedAddress(&scales.a[32 * i + Lane()]), of_a_[i]);
      of_a_[i] += problem_.args.a.scales.depth_stride;
    }
    if (!problem_.has_column_scales && Lane() < kBoxes) {
      CpAsync4(SharedAddress(&scales.b[Lane()]), of_b_);
    }
    of_b_ += problem_.args.b.scales.depth_stride;
    full.ArriveAfterCpAsync();
    ++cursor_.k_tiles;
  }

 private:
  static constexpr int kCopies = Shape::kMostRows / 32;

  const Problem& problem_;
  Shared<Shape>& shared_;
  ScaleCursor<Shape> cursor_;
  const float* of_a_[kCopies];
  const float* of_b_;
};

// The boxes of one tile that TMA copies. Those that lie wholly outside `b` are left out: what then
// stays in shared memory only reaches sums that nobody stores.
template <typename Shape>
class BoxLoader {
 public:
  __device__ __forceinline__ BoxLoader(const Problem& problem, const Tile& tile)
      : problem_(problem),
        group_(problem.args.b.group_stride == 0 ? 0 : Uniform(tile.group)),
        row_(Uniform(tile.row)),
        rows_(problem.gathers ? 0 : RoundUp(Uniform(tile.rows), kWarpRows)),
        column_(Uniform(tile.column)),
        boxes_(CeilDiv(min(problem.columns - column_, problem.tile_columns), kBoxLines) *
               (problem.args.epilogue.is_gated ? 2 : 1)),
        policy_(Uniform(tile.is_alone) ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal) {}

  // One thread.
  __device__ __forceinline__ void Load(typename Shared<Shape>::Stage& stage, Mbarrier& full,
                                       int term) const {
    full.ArriveExpectTx((boxes_ * kBoxLines + rows_) * kSwizzleBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (box >= boxes_) break;
      TmaLoad(SharedAddress(&stage.b[box]), problem_.b[box % 2], full, term,
              problem_.ColumnOf(column_, box), group_, policy_);
    }
#pragma unroll 1
    for (int row = 0; row < rows_;) {
      const bool is_box = rows_ - row >= kBoxLines;
      TmaLoad(SharedAddress(stage.a.rows[0][row]), is_box ? problem_.a_box : problem_.a_few, full,
              term, row_ + row, 0, CachePolicy::kEvictNormal);
      row += is_box ? kBoxLines : kWarpRows;
    }
  }

 private:
  const Problem& problem_;
  int group_;
  int row_, rows_;
  int column_;
  int boxes_;
  CachePolicy policy_;
};

// One warp.
template <typename Shape>
__device__ __forceinline__ void ProduceFactors(const Problem& problem, Shared<Shape>& shared) {
  // Claiming the next tile and reading its sources take less time than these. Seven are no faster.
  constexpr int kEndingKTiles = 4;
  RingCursor cursor;
  ScaleLoader<Shape> scales(problem, shared);
  ForEachTile(shared, [&](const auto& queued) {
    const int k_tiles = Uniform(queued.tile.k_tiles);
    if (k_tiles == 0) return shared.tile_ending.Arrive();
    const BoxLoader<Shape> boxes(problem, queued.tile);
    if constexpr (Shape::kIsFp8) scales.Begin(queued);
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i, cursor.Advance(kStages)) {
      Mbarrier& full = shared.ring.full[cursor.stage];
      shared.ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
      if (ElectOne()) boxes.Load(shared.stages[cursor.stage], full, i * Shape::kDepth);
      if (i == max(k_tiles - kEndingKTiles, 0)) shared.tile_ending.Arrive();
      __syncwarp();
      if constexpr (Shape::kIsFp8) scales.LoadNext(full);
    }
  });
  CpAsyncCommit();
  CpAsyncWait<0>();
}

// `kGatherThreads`, of which eight copy a row's k-tile.
template <typename Shape>
__device__ __forceinline__ void GatherRows(const Problem& problem, Shared<Shape>& shared) {
  using T = typename Shape::T;
  constexpr int kRowStep = kGatherThreads / 8, kCopies = Shape::kMostRows / kRowStep;
  const int row = static_cast<int>(threadIdx.x % kGatherThreads / 8), chunk = Lane() % 8;
  const auto stride_bytes = static_cast<uint32_t>(problem.args.a.row_stride * sizeof(T));
  const int line_bytes = static_cast<int>(problem.args.k * sizeof(T));
  RingCursor cursor;
  ForEachTile(shared, [&](const auto& queued) {
    const int k_tiles = Uniform(queued.tile.k_tiles), rows = Uniform(queued.tile.rows);
    if (k_tiles == 0) return;
    uint32_t sources[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) sources[i] = queued.sources[i * kRowStep + row];
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, cursor.Advance(kStages)) {
      const int byte = k_tile * kSwizzleBytes + chunk * 16;
      const bool is_inside = byte < line_bytes;
      const char* from = static_cast<const char*>(problem.args.a.data) + (is_inside ? byte : 0);
      asm volatile("" : "+l"(from));  // Or each copy would add its two parts again.
      const uint32_t to = SharedAddress(&shared.stages[cursor.stage].a.rows[0][row][chunk ^ row]);
      shared.ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i * kRowStep / kWarpRows * kWarpRows >= rows) break;
        asm volatile("" : "+r"(sources[i]));  // Or each address would take two registers.
        CpAsync16(to + i * kRowStep * kSwizzleBytes, from + uint64_t{sources[i]} * stride_bytes,
                  is_inside);
      }
      shared.ring.full[cursor.stage].ArriveAfterCpAsync();
    }
  });
  CpAsyncCommit();
  CpAsyncWait<0>();
}

}  // namespace infini::ops::gpu::tall::ragged
