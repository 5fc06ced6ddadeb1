#pragma once

// What the warps of the ragged product share: its parameters, its tiles and its shared memory.

#include <type_traits>

#include "gpu/product/sm90/tall/problem.cuh"

namespace infini::ops::gpu::tall::ragged {

// A tile has this many lines of `b`, in boxes. A warpgroup has two: with a gate, the first is the
// gate's and the second the up's.
inline constexpr int kTileLines = 256;
inline constexpr int kBoxLines = 64;
inline constexpr int kBoxes = kTileLines / kBoxLines;
inline constexpr int kStages = 4;
inline constexpr int kGatherThreads = 64;

template <typename Element>
struct TileShape {
  using T = Element;
  static constexpr bool kIsFp8 = std::is_same_v<T, Float8E4M3>;
  static constexpr int kColumns = kTileLines;
  static constexpr int kDepth = kSwizzleColumns<T>;
  // What the stages have room for. With fp8, what the registers hold beside one k-tile's sums.
  static constexpr int kMostRows = kIsFp8 ? 128 : 176;
  static constexpr int kRowStep = kIsFp8 ? 64 : 16;  // Between the heights of tiles.
};

struct Tile {
  int group;
  int row, rows;  // No rows: there are no more tiles.
  int column;
  int k_tiles;    // None where the rows belong to no group.
  bool is_alone;  // No other tile reads the same weights.
};

struct Problem {
  // The column of `out` to which a tile's `box` starts to contribute.
  __device__ __forceinline__ int ColumnOf(int first_column, int box) const {
    return first_column + (args.epilogue.is_gated ? box / 2 : box) * kBoxLines;
  }

  // Where line `line` of a tile is in `b`. Those past the end are the last again.
  __device__ __forceinline__ int LineOf(const Tile& tile, int line) const {
    const int box = line / kBoxLines, column = ColumnOf(tile.column, box) + line % kBoxLines;
    return min(column, columns - 1) * line_step + box % 2 * up_offset;
  }

  __device__ __forceinline__ float BiasOf(const Tile& tile, int line) const {
    const MatrixView& addend = args.epilogue.addend;
    if (addend.data == nullptr || tile.k_tiles == 0) return 0;
    return LoadFloat(addend.data, args.AddendDataType(),
                     addend.Offset(tile.group, 0, LineOf(tile, line)));
  }

  CUtensorMap b[2];          // For even and odd boxes.
  CUtensorMap a_box, a_few;  // As high as a box, and `kWarpRows`.
  Product::Args args;
  GroupGuard guard;
  int* claimed_tiles;  // Or null: the blocks then take the tiles in turns.
  int columns;         // Of `out`.
  int tile_columns;
  int tiles_across;
  int k_tiles;
  int line_step;
  int up_offset;
  bool gathers;
  bool has_column_scales;  // Those of `b` are applied at the end, and not to each k-tile.
  bool has_column_terms;   // There are such scales, or a bias.
};

template <typename Shape>
struct QueuedTile {
  Tile tile;
  int sources[Shape::kMostRows];  // The rows of `a`. The last one repeats.
  alignas(16) ColumnTerms terms[Shape::kIsFp8 ? kTileLines : 1];
};

template <typename Shape>
struct Shared {
  struct Stage {
    SwizzledTile<typename Shape::T, Shape::kMostRows, Shape::kDepth> a;
    SwizzledTile<typename Shape::T, kBoxLines, Shape::kDepth> b[kBoxes];
  };
  struct alignas(16) KTileScales {
    float a[Shape::kMostRows];
    float b[kBoxes];
  };
  static constexpr int kQueued = 3;

  Stage stages[kStages];
  StoreBuffer out[kConsumerWarps];
  std::conditional_t<Shape::kIsFp8, KTileScales[ScaleCursor<Shape>::kStages], char> scales;
  QueuedTile<Shape> queue[kQueued];
  RingBarriers<kStages> ring;
  RingBarriers<kQueued> queued;
  Mbarrier scales_empty[2];
  Mbarrier tile_ending;  // Few of its k-tiles remain to be asked for.
};

// Calls `visit` on each `QueuedTile` of this block. Whole warps call it.
template <typename Shape, typename Visit>
__device__ __forceinline__ void ForEachTile(Shared<Shape>& shared, const Visit& visit) {
#pragma unroll 1
  for (RingCursor cursor;; cursor.Advance(Shared<Shape>::kQueued)) {
    shared.queued.full[cursor.stage].Wait(cursor.parity);
    if (Uniform(shared.queue[cursor.stage].tile.rows) == 0) return;
    visit(shared.queue[cursor.stage]);
    shared.queued.empty[cursor.stage].Arrive();
  }
}

}  // namespace infini::ops::gpu::tall::ragged
