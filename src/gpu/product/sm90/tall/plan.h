#pragma once

// How the tall product divides its work. The constants come from sweeps on an H100.

#include <algorithm>
#include <cstdint>

#include "core/strided.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu::tall {

inline constexpr int kTileRows = 128;
inline constexpr int kMaxTileColumns = 256;

inline constexpr int kTileColumnStep = 64;

struct Plan {
  int tile_columns;
  int tiles_down;
  int tiles_across;
  int tiles;  // Of the whole batch.
};

// Whether every size, and the number of tiles, is well within an `int`.
inline bool FitsPlan(const Product::Args& args) {
  constexpr std::int64_t kLimit = 1 << 30;
  return std::max({args.m, args.n, args.k}) < kLimit &&
         args.groups.count * CeilDiv<std::int64_t>(args.m, kTileRows) *
                 CeilDiv<std::int64_t>(args.n, kTileColumnStep) <
             kLimit;
}

// Takes the width of tile whose last round leaves the fewest multiprocessors idle, for its speed.
inline Plan PlanTiles(const Product::Args& args, int multiprocessors) {
  Plan best{};
  std::int64_t least_cycles = INT64_MAX;
  for (int columns = kMaxTileColumns; columns > 0; columns -= kTileColumnStep) {
    Plan plan{columns, CeilDiv(static_cast<int>(args.m), kTileRows),
              CeilDiv(static_cast<int>(args.n), columns)};
    plan.tiles = static_cast<int>(args.groups.count) * plan.tiles_down * plan.tiles_across;
    // For 64 terms: the tensor cores' time and a little more, or that of filling shared memory.
    const int k_tile_cycles = std::max(4 * columns + 64, 2 * (kTileRows + columns));
    const std::int64_t cycles = std::int64_t{CeilDiv(plan.tiles, multiprocessors)} * k_tile_cycles;
    if (cycles < least_cycles) {
      best = plan;
      least_cycles = cycles;
    }
  }
  return best;
}

}  // namespace infini::ops::gpu::tall
