#pragma once

// What the warps of the tall product share: its parameters and its shared memory.

#include "gpu/base/sm90/ring.cuh"
#include "gpu/product/sm90/tall/plan.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu::tall {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kThreads = kWarpgroupThreads + 32 * kConsumerWarps;
inline constexpr int kWarpRows = kTileRows / kConsumerWarps;
inline constexpr int kStoreColumns = 32;

// Half of a tile's columns are the gate's, and half the up's. A stage holds one k-tile of the sum.
template <typename Element, int kTileColumns>
struct TileShape {
  using T = Element;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kOutColumns = kColumns / 2;
  static constexpr int kDepth = kSwizzleColumns<T>;
};

// TMA takes longer to fill a line with zeros than to copy one, so the last tile has a shorter box.
// What then stays in shared memory only reaches sums that nobody stores.
struct LineMaps {
  CUtensorMap whole, last;
};

struct Problem {
  LineMaps a, b;
  CUtensorMap out;
  Product::Args args;
  Plan plan;
  int columns;  // Of `out`.
};

// A place in `out`. Tiles go down a band of rows and then across, so that those in flight together
// share their operands in the L2.
struct Tile {
  __device__ Tile(const Problem& problem, int number, int columns) {
    constexpr int kBandTiles = 16;
    const Plan& plan = problem.plan;
    batch = number / (plan.tiles_down * plan.tiles_across);
    number %= plan.tiles_down * plan.tiles_across;
    const int above = number / plan.tiles_across / kBandTiles * kBandTiles;
    const int height = min(kBandTiles, plan.tiles_down - above);
    const int within = number - above * plan.tiles_across;
    row = (above + within % height) * kTileRows;
    column = within / height * columns;
  }

  int batch;
  int row;
  int column;
};

// What one store takes from a warp, with TMA's 64-byte swizzle.
struct alignas(512) StoreBuffer {
  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ row / 2 % 4]; }

  uint4 chunks[kWarpRows][kStoreColumns / 8];
};

template <typename Shape>
struct Shared {
  struct Stage {
    SwizzledTile<typename Shape::T, kTileRows, Shape::kDepth> a;
    SwizzledTile<typename Shape::T, Shape::kColumns, Shape::kDepth> b;
  };
  static constexpr int kStages = (208 << 10) / sizeof(Stage);
  static constexpr int kStoreBuffers = kStages * sizeof(Stage) > 192 << 10 ? 2 : 4;

  Stage stages[kStages];
  StoreBuffer out[kConsumerWarps][kStoreBuffers];
  RingBarriers<kStages> ring;
};

}  // namespace infini::ops::gpu::tall
