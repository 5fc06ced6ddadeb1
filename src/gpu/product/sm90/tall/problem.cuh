#pragma once

// What the warps of the tall product share: its parameters, its tiles and its shared memory.

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/product/group_guard.cuh"
#include "gpu/product/sm90/tall/plan.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu::tall {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kConsumerThreads = 32 * kConsumerWarps;
inline constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;
inline constexpr int kWarpRows = kTileRows / kConsumerWarps;
inline constexpr int kStoreColumns = 32;

// 8-bit factors are scaled, and 16-bit ones gated: half of a tile's columns are then the gate's,
// and half the up's. A stage holds one k-tile of the sum.
template <typename Element, int kTileColumns, bool kHasFineScales = false>
struct TileShape {
  using T = Element;
  static constexpr bool kIsGated = sizeof(T) == 2;
  static constexpr bool kIsFp8 = std::is_same_v<T, Float8E4M3>;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kOutColumns = kIsGated ? kColumns / 2 : kColumns;
  static constexpr int kDepth = kSwizzleColumns<T>;
  // Wherever the tile lies, each run of this many of its columns is within one block of scales.
  static constexpr int kScaleColumns =
      kHasFineScales ? 1 : std::gcd(kColumns, FactorScales::kBlock);
};

// TMA takes longer to fill a line with zeros than to copy one, so a tile with few lines has a
// shorter box. What then stays in shared memory only reaches sums that nobody stores.
struct LineMaps {
  CUtensorMap whole, few;
  int few_lines;  // Or 0.
};

struct Problem {
  LineMaps a, b;
  CUtensorMap out;
  Product::Args args;
  GroupGuard guard;
  Plan plan;
  int columns;  // Of `out`.
  int k_tiles;
  bool has_out_map;        // TMA can address `out`.
  bool has_column_scales;  // Those of `b` are applied at the end, and not to each k-tile.
  bool has_column_terms;   // There are such scales, or a bias.
};

// This block's place in `out`. Tiles go down a band of rows and then across, so that those in
// flight together share their operands in the L2.
struct Tile {
  static constexpr int kBandTiles = 16;

  __device__ __forceinline__ Tile(const Problem& problem, int step, int width) {
    const Plan& plan = problem.plan;
    const int rank = static_cast<int>(ClusterRank());
    const int band = plan.cluster.multicasts() ? kBandTiles / 2 : kBandTiles;
    const int above = step / (plan.steps_across * band) * band;
    const int height = min(band, plan.steps_down - above);
    const int within = step - above * plan.steps_across;
    const int down =
        (above + within % height) * plan.cluster.tiles + (rank & (plan.cluster.tiles - 1));
    const RowTile tile = problem.args.groups.Tile(down, problem.args.m, kTileRows);
    group = static_cast<int>(tile.group);
    row = static_cast<int>(tile.first_row);
    rows = static_cast<int>(tile.rows);
    column = within / height * width;
    columns = min(width, problem.columns - column);
    first_k_tile = (rank & (plan.cluster.splits - 1)) * plan.k_tiles;
    k_tiles = min(plan.k_tiles, problem.k_tiles - first_k_tile);
    if (problem.args.groups.is_ragged && (tile.is_padding || rows == 0)) k_tiles = 0;
  }

  int group;
  int row, rows;  // A cluster's second tile may have none. It still takes its turns in the ring.
  int column, columns;
  int first_k_tile, k_tiles;  // None for a ragged tile that is empty, or belongs to no group.
};

// Calls `prefetch` on the first tile while the kernel before may still run, waits for that kernel,
// and then visits every tile. With ragged groups, the caller must have waited already.
template <typename Visit, typename Prepare>
__device__ __forceinline__ void ForEachTile(const Problem& problem, int width, Visit visit,
                                            Prepare prefetch) {
  const Plan& plan = problem.plan;
#pragma unroll 1
  for (int step = static_cast<int>(ClusterIndex()); step < plan.steps_down * plan.steps_across;
       step += plan.clusters) {
    const Tile tile(problem, step, width);
    if (step < plan.clusters) {
      prefetch(tile);
      WaitForPreviousKernel();
    }
    visit(tile);
  }
}

template <typename Visit>
__device__ __forceinline__ void ForEachTile(const Problem& problem, int width, Visit visit) {
  ForEachTile(problem, width, visit, [](const Tile&) {});
}

// What one store takes from a warp, with TMA's 64-byte swizzle.
struct alignas(512) StoreBuffer {
  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ row / 2 % 4]; }

  uint4 chunks[kWarpRows][kStoreColumns / 8];
};

// fp8's scales have a ring of their own. Every thread that reads it arrives itself, which is the
// only order that racecheck sees. To make that rare, it is freed half at a time.
template <typename Shape>
struct ScaleCursor {
  // Narrow tiles pass sooner, so more are in flight.
  static constexpr unsigned kStages = Shape::kColumns <= 64 ? 16 : 8, kHalf = kStages / 2;

  __device__ unsigned stage() const { return k_tiles % kStages; }
  __device__ unsigned half() const { return stage() / kHalf; }
  __device__ unsigned parity() const { return k_tiles / kStages % 2; }
  __device__ bool starts_half() const { return k_tiles % kHalf == 0; }
  __device__ bool ends_half() const { return k_tiles % kHalf == kHalf - 1; }

  unsigned k_tiles = 0;
};

// What finishes a column of 8-bit factors' sums.
struct alignas(8) ColumnTerms {
  float scale;
  float bias;
};

template <typename Shape>
struct Shared {
  struct Stage {
    SwizzledTile<typename Shape::T, kTileRows, Shape::kDepth> a;
    SwizzledTile<typename Shape::T, Shape::kColumns, Shape::kDepth> b;
  };
  struct alignas(16) KTileScales {
    float a[kTileRows];
    float b[Shape::kColumns / Shape::kScaleColumns];
  };

  static constexpr int kScaleStages = Shape::kIsFp8 ? ScaleCursor<Shape>::kStages : 1;
  static constexpr int kBarriersBytes = 256;
  static constexpr int kRoom = (227 << 10) - kScaleStages * sizeof(KTileScales) -
                               Shape::kColumns * sizeof(ColumnTerms) - kBarriersBytes;
  // As many stages as leave each warp two buffers to store from, and then as many of those as fit.
  static constexpr int kStageBytes = sizeof(Stage);
  static constexpr int kBuffersBytes = kConsumerWarps * sizeof(StoreBuffer);
  static constexpr int kStages = (kRoom - 2 * kBuffersBytes) / kStageBytes;
  static constexpr int kStoreBuffers =
      std::min((kRoom - kStages * kStageBytes) / kBuffersBytes, Shape::kOutColumns / kStoreColumns);

  Stage stages[kStages];
  StoreBuffer out[kConsumerWarps][kStoreBuffers];
  KTileScales scales[kScaleStages];
  alignas(16) ColumnTerms columns[Shape::kIsGated ? 1 : Shape::kColumns];
  RingBarriers<kStages> ring;
  Mbarrier scales_empty[2];
  Mbarrier columns_full, columns_empty;
};

}  // namespace infini::ops::gpu::tall
