#pragma once

// How the tall product divides its work.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/strided.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu::tall {

inline constexpr int kTileRows = 128;
inline constexpr int kMaxTileColumns = 256;

// Tiles come in every width that is a multiple of this.
constexpr int TileColumnStep(bool is_gated) { return is_gated ? 64 : 32; }

// Whether each column of `b` has scales of its own along the sum. Few checkpoints have such, and
// they get one width of tile.
inline bool HasFineScales(const Product::Args& args) {
  const FactorScales& scales = args.b.scales;
  return scales.line_stride != 0 && !scales.has_line_blocks && scales.depth_stride != 0;
}
inline constexpr int kFineTileColumns = 128;

// The blocks of a cluster. At most one of the two numbers is above 1.
struct ClusterShape {
  INFINI_OPS_HOST_DEVICE int size() const { return tiles * splits; }
  INFINI_OPS_HOST_DEVICE bool multicasts() const { return tiles > 1; }

  int tiles = 1;   // Two lie one above the other, and read `b` once. Sharing `a` gains under 1%.
  int splits = 1;  // The parts of one tile's sum. Above 1, no cluster has a second tile.
};

// A step is the tiles that a cluster works on at once.
struct Plan {
  int tile_columns;
  ClusterShape cluster;
  int steps_down;  // Through all groups.
  int steps_across;
  int clusters;
  int k_tiles;  // Of each block, but the last one of a split sum may have fewer.
};

// Whether every size, and the number of tiles, is well within an `int`.
inline bool FitsPlan(const Product::Args& args) {
  constexpr std::int64_t kLimit = 1 << 29;
  const std::int64_t tiles_down = args.groups.CountTiles(args.m, kTileRows);
  return std::max({args.m, args.n, args.k, tiles_down * kTileRows}) < kLimit &&
         tiles_down * CeilDiv<std::int64_t>(args.n, TileColumnStep(false)) < kLimit;
}

class Planner {
 public:
  Planner(const Product::Args& args, int k_tiles, int multiprocessors)
      : args_(args), k_tiles_(k_tiles), multiprocessors_(multiprocessors) {}

  // Takes the plan whose last round leaves the fewest multiprocessors idle, for its speed.
  Plan Best() const {
    constexpr ClusterShape kClusters[] = {{1, 1}, {2, 1}, {1, 2}, {1, 4}};
    const bool is_gated = args_.epilogue.is_gated;
    Plan best{};
    double least_time = HUGE_VAL;
    for (int columns = kMaxTileColumns; columns > 0; columns -= TileColumnStep(is_gated)) {
      if (HasFineScales(args_) && columns != kFineTileColumns) continue;
      for (const ClusterShape& cluster : kClusters) {
        const Plan plan = Make(columns, cluster);
        if (!CanRun(plan)) continue;
        const double time = Rounds(plan) * (is_gated ? GatedCycles(plan) : TileNanoseconds(plan)) +
                            ClusterNanoseconds(plan);
        if (time >= least_time) continue;
        best = plan;
        least_time = time;
      }
    }
    return best;
  }

 private:
  Plan Make(int columns, const ClusterShape& cluster) const {
    const auto tiles_down = static_cast<int>(args_.groups.CountTiles(args_.m, kTileRows));
    Plan plan{columns, cluster, CeilDiv(tiles_down, cluster.tiles),
              CeilDiv(static_cast<int>(args_.n), columns)};
    const int steps = plan.steps_down * plan.steps_across;
    plan.clusters = cluster.splits > 1 ? steps : std::min(steps, multiprocessors_ / cluster.tiles);
    plan.k_tiles = CeilDiv(k_tiles_, cluster.splits);
    return plan;
  }

  bool CanRun(const Plan& plan) const {
    const int size = plan.cluster.size();
    if (size == 1) return true;
    if (args_.epilogue.is_gated || args_.groups.is_ragged) return false;
    // The multiprocessors come in groups that clusters of 4 do not fill.
    const int room = size == 4 ? multiprocessors_ * 7 / 32 : multiprocessors_ / 2;
    return plan.clusters <= room && (plan.cluster.splits - 1) * plan.k_tiles < k_tiles_;
  }

  // Where ragged groups outnumber the rows, most of their tiles are empty.
  int Rounds(const Plan& plan) const {
    const int steps_down = args_.groups.is_ragged
                               ? std::min(plan.steps_down, static_cast<int>(args_.m))
                               : plan.steps_down;
    return CeilDiv(steps_down * plan.steps_across, plan.clusters);
  }

  // For a k-tile on an H100: the tensor cores' time and a little more, or that of filling shared
  // memory.
  static double GatedCycles(const Plan& plan) {
    return std::max(4 * plan.tile_columns + 64, 2 * (kTileRows + plan.tile_columns));
  }

  // This and the next are fitted to fp8 on an H100, at 65 to 512 rows of nine weights. There the
  // chosen plan takes at most 5% longer than the best.
  static double TileNanoseconds(const Plan& plan) {
    const double columns = plan.tile_columns;
    const double k_tile = 100 + 2.4 * columns + 0.1 * columns / plan.cluster.tiles;
    return plan.k_tiles * k_tile + 4 * columns;
  }

  static double ClusterNanoseconds(const Plan& plan) {
    if (plan.cluster.splits > 1) return 700 + 11 * plan.tile_columns * plan.cluster.splits;
    return plan.cluster.multicasts() ? 100 : 0;
  }

  const Product::Args& args_;
  int k_tiles_;
  int multiprocessors_;
};

}  // namespace infini::ops::gpu::tall
