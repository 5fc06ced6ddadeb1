// How the output of a matrix product is cut into tiles, one task each.

#pragma once

#include <cstdint>

#include "core/strided.h"
#include "primitives/product/groups.h"

namespace infini::ops::cpu {

struct ProductShape {
  int64_t batch;
  int64_t m;
  int64_t n;
  int64_t k;
};

// What a multiplication method asks of its tiles.
struct TileLimits {
  int64_t m_step;  // A tile's sides are multiples of the steps.
  int64_t n_step;  // Even, so that no tile parts the two columns of an interleaved gate.
  int64_t max_m;
  int64_t max_n;
  int64_t max_area;
  int64_t load_cost;  // Of fetching one element of a factor, in multiply-adds.
};

struct Tiling {
  int64_t tile_m;
  int64_t tile_n;
  int64_t m_tiles;
  int64_t n_tiles;
  int64_t tiles_per_task;  // More than one where a tile is too little work to hand to a thread.
};

// The tiling with which the busiest of up to `max_threads` finishes soonest.
Tiling ChooseTiling(const ProductShape& shape, const TileLimits& limits, int64_t max_threads);

// Lists the ragged groups that have rows, and counts them. The largest come first, so that the
// threads finish on small tiles.
int64_t ListGroups(const Groups& groups, int64_t m, RowTile* list);

// The `max_threads` to tile one ragged group for: its share of a few tiles for each thread.
int64_t PartsOfGroup(int64_t rows, int64_t all_rows);

}  // namespace infini::ops::cpu
