#pragma once

// How the rows of a product divide among its matrices of weights, and into tiles.

#include <cstdint>

#include "core/strided.h"

namespace infini::ops {

// Some adjacent rows of one group. There may be none.
struct RowTile {
  int64_t group = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  bool is_padding = false;  // The rows belong to no group, and become zeros.
};

// A uniform batch, where each group has `m` rows of its own, or ragged groups, which share the `m`
// rows out: group `g` has those from `End(g - 1)` up to `End(g)`.
struct Groups {
  int64_t count = 1;
  bool is_ragged = false;
  DataType end_dtype = DataType::kInt32;
  const void* ends = nullptr;  // On the device.
  int64_t end_stride = 0;
  // Two hints, which a kernel may ignore. With the first, the ends were written well before the
  // previous kernel, so a prefetch may go by them. With the second, nobody reads the padding.
  bool has_early_ends = false;
  bool may_skip_padding = false;
  // If given, row `i` of ragged groups is row `sources[i]` of `a` and of its scales. They are on
  // the device, and all `m` are valid.
  const int32_t* sources = nullptr;

  // Clamped, so that a bad end leads no kernel out of its tensors. Group `count` is the padding.
  INFINI_OPS_HOST_DEVICE int64_t End(int64_t group, int64_t m) const {
    if (group < 0) return 0;
    const int64_t end = group < count ? StoredEnd(group) : m;
    return end < 0 ? 0 : end < m ? end : m;
  }

  // Calls `check(index, limit)` on what must be in `[0, limit)` for this group's end to be valid.
  template <typename Check>
  INFINI_OPS_HOST_DEVICE void CheckEnd(int64_t group, int64_t m, const Check& check) const {
    check(StoredEnd(group), m + 1);
    check(End(group - 1, m), End(group, m) + 1);
  }

  // The host does not know the ragged groups' sizes, so it counts one tile more for each.
  INFINI_OPS_HOST_DEVICE int64_t CountTiles(int64_t m, int64_t tile_rows) const {
    return is_ragged ? m / tile_rows + count + 1 : count * CeilDiv(m, tile_rows);
  }

  // Tile `index` of those that `CountTiles` counts.
  INFINI_OPS_HOST_DEVICE RowTile Tile(int64_t index, int64_t m, int64_t tile_rows) const {
    RowTile tile;
    int64_t end = m;
    if (is_ragged) {
      tile.group = GroupOfTile(index, m, tile_rows);
      const int64_t within = index - FirstTile(tile.group, m, tile_rows);
      tile.first_row = End(tile.group - 1, m) + within * tile_rows;
      tile.is_padding = tile.group == count;
      end = End(tile.group, m);
    } else if (count == 1) {
      tile.first_row = index * tile_rows;
    } else {
      tile.group = index / CeilDiv(m, tile_rows);
      tile.first_row = index % CeilDiv(m, tile_rows) * tile_rows;
    }
    const int64_t left = end - tile.first_row;
    tile.rows = left < 0 ? 0 : left < tile_rows ? left : tile_rows;
    return tile;
  }

 private:
  INFINI_OPS_HOST_DEVICE int64_t StoredEnd(int64_t group) const {
    return LoadIndex(ends, end_dtype, group * end_stride);
  }

  // This leaves room for all tiles of the groups before, and needs no prefix sum over them.
  INFINI_OPS_HOST_DEVICE int64_t FirstTile(int64_t group, int64_t m, int64_t tile_rows) const {
    return End(group - 1, m) / tile_rows + group;
  }

  // The last group whose first tile is at most `index`, by bisection.
  INFINI_OPS_HOST_DEVICE int64_t GroupOfTile(int64_t index, int64_t m, int64_t tile_rows) const {
    int64_t low = 0, high = count;
    while (low < high) {
      const int64_t middle = high - (high - low) / 2;
      if (FirstTile(middle, m, tile_rows) <= index) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace infini::ops
