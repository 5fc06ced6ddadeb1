#pragma once

// How the streaming product divides its work. Measurements are from an H100.

#include <algorithm>
#include <cstdint>

#include "core/strided.h"

namespace infini::ops::gpu {

// A panel is up to 64 rows of weights, the height of one `wgmma`. A tile is one or two panels.
// A slab is 64 elements of the sum, and a step is the slabs that one stage of the ring holds.
struct StreamingPlan {
  static constexpr int kSlabBytes = 128;  // Per row.
  static constexpr int kMaxPanelRows = 64;
  static constexpr int kMaxStages = 8;
  static constexpr int kMaxSplits = 4;

  INFINI_OPS_HOST_DEVICE int panel_bytes() const { return panel_rows * step_slabs * kSlabBytes; }
  INFINI_OPS_HOST_DEVICE int stage_bytes() const {
    return (panels * panel_rows + tokens) * step_slabs * kSlabBytes;
  }

  int tokens;      // Rounded up to 8, 16, 32 or 64.
  int panels;      // In a gated product two: the gate's rows and the up's.
  int panel_rows;  // A multiple of 8.
  int tiles;
  int splits;  // The blocks of a cluster, which share one tile's sum.
  int blocks;
  int step_slabs;
  int steps;
  int stages;
  int prefetched_steps;  // What goes to L2 while the previous kernel still runs.
  int closing_steps;     // The next kernel may move in when this many remain to be asked for.
};

namespace detail {

// Under half of a multiprocessor's shared memory, so that the next product fits beside this one.
inline constexpr int kRingBytes = 106 << 10;
inline constexpr int kStageBytes = 36 << 10;
inline constexpr int kPrefetchedBytes = 96 << 10;
inline constexpr int kClosingBytes = 32 << 10;

// Tiles of equal height that give every block the same number of them.
inline void ChooseTiles(StreamingPlan& plan, int rows, bool is_gated, int multiprocessors) {
  const int groups = std::max(1, multiprocessors / plan.splits);
  const int share = CeilDiv(rows, groups);
  const int rounds = CeilDiv(share, 2 * StreamingPlan::kMaxPanelRows);
  plan.panels = is_gated || share > StreamingPlan::kMaxPanelRows ? 2 : 1;
  plan.panel_rows = RoundUp(CeilDiv(share, rounds * plan.panels), 8);
  plan.tiles = CeilDiv(rows, plan.panels * plan.panel_rows);
  plan.blocks = CeilDiv(plan.tiles, CeilDiv(plan.tiles, groups)) * plan.splits;
}

// A block's time in cycles: it waits for memory, for L2, or for `wgmma`, which takes as long for a
// short panel as for a full one.
inline std::int64_t EstimateCycles(const StreamingPlan& plan, int m, int slabs) {
  constexpr int kMemoryCyclesPerRow = 9, kCacheCyclesPerRow = 6, kCyclesPerPanel = 128;
  constexpr int kClusterCycles = 2000;
  const int rows = plan.panels * plan.panel_rows;
  const std::int64_t per_slab = std::max(
      {rows * kMemoryCyclesPerRow, (rows + m) * kCacheCyclesPerRow, plan.panels * kCyclesPerPanel});
  return per_slab * CeilDiv(slabs, plan.splits) * CeilDiv(plan.tiles * plan.splits, plan.blocks) +
         (plan.splits > 1 ? kClusterCycles : 0);
}

}  // namespace detail

inline StreamingPlan PlanStreaming(int m, int rows, int slabs, bool is_gated, int multiprocessors) {
  StreamingPlan plan{};
  plan.tokens = m <= 8 ? 8 : m <= 16 ? 16 : m <= 32 ? 32 : 64;
  plan.splits = 1;
  detail::ChooseTiles(plan, rows, is_gated, multiprocessors);
  for (StreamingPlan split = plan; (split.splits *= 2) <= StreamingPlan::kMaxSplits;) {
    detail::ChooseTiles(split, rows, is_gated, multiprocessors);
    const bool has_one_tile_per_cluster = split.blocks == split.tiles * split.splits;
    if (has_one_tile_per_cluster &&
        detail::EstimateCycles(split, m, slabs) < detail::EstimateCycles(plan, m, slabs)) {
      plan = split;
    }
  }

  plan.step_slabs = 1;
  while (2 * plan.stage_bytes() <= detail::kStageBytes &&
         4 * plan.step_slabs * plan.splits <= slabs) {
    plan.step_slabs *= 2;
  }
  plan.steps = CeilDiv(slabs, plan.step_slabs);
  plan.stages = std::min(StreamingPlan::kMaxStages, detail::kRingBytes / plan.stage_bytes());
  const int step_bytes = plan.panels * plan.panel_bytes();
  plan.prefetched_steps = detail::kPrefetchedBytes / step_bytes;
  plan.closing_steps = detail::kClosingBytes / step_bytes;
  return plan;
}

}  // namespace infini::ops::gpu
