#pragma once

// How the streaming product divides its work. The constants come from sweeps on an H100.

#include <algorithm>

#include "core/strided.h"
#include "gpu/base/sm90/tensor_map.cuh"

namespace infini::ops::gpu::streaming {

// A panel is up to 64 rows of weights, the height of one `wgmma`. A tile is one or two panels.
// A k-tile is 128 bytes of the sum, and a step is the k-tiles that one stage of the ring holds.
struct Plan {
  static constexpr int kMaxPanelRows = 64;
  static constexpr int kMaxStages = 8;

  INFINI_OPS_HOST_DEVICE int panel_bytes() const {
    return panel_rows * step_k_tiles * kSwizzleBytes;
  }
  INFINI_OPS_HOST_DEVICE int stage_bytes() const {
    return (panels * panel_rows + tokens) * step_k_tiles * kSwizzleBytes;
  }

  // With room to align it, and for the rows that `wgmma` reads past a short panel.
  INFINI_OPS_HOST_DEVICE int ring_bytes() const {
    const int overread_rows = std::max(0, kMaxPanelRows - panel_rows - tokens * step_k_tiles);
    return kSwizzleAlignment + stages * stage_bytes() + overread_rows * kSwizzleBytes;
  }

  int tokens;      // Rounded up to 8, 16, 32 or 64.
  int panels;      // In a gated product two: the gate's rows and the up's.
  int panel_rows;  // A multiple of 8.
  int tiles;
  int clusters;
  int cluster_size;   // Its blocks share the sum of one tile. Above 1, no cluster has a second.
  int least_k_tiles;  // Those that are multiplied together. The tail is padded to as many.
  int step_k_tiles;
  int steps;  // Of each block, but the last ones of a cluster may have fewer.
  int stages;
  int prefetched_steps;  // What goes to L2 while the previous kernel still runs.
  int closing_steps;     // The next kernel may move in when this many remain to be asked for.
};

// Each fp8 k-tile of each panel has sums of its own. Several are in flight, as registers allow, so
// that the tensor cores work on while the first are scaled.
constexpr int Fp8KTilesInFlight(int tokens, int panels) { return (tokens <= 32 ? 4 : 2) / panels; }

struct Sizes {
  int m;
  int rows;  // Of weights.
  int k_tiles;
  bool is_gated;
  bool is_scaled;  // The factors have 8 bits.
  bool is_fp8;
};

inline Plan PlanClusters(const Sizes& sizes, int most_clusters, int cluster_size) {
  const auto [m, rows, all_k_tiles, is_gated, is_scaled, is_fp8] = sizes;
  // Over half of a multiprocessor's shared memory. If two blocks fit, those of the next product
  // crowd onto the multiprocessors that come free first, which costs 5 to 10%.
  constexpr int kRingBytes = 148 << 10;
  // Long runs of each row suit the memory: stages half this size cost 2%.
  constexpr int kStageBytes = 52 << 10;
  // Each is worth about a microsecond per product, and more of either gains nothing.
  constexpr int kPrefetchedBytes = 64 << 10;
  constexpr int kClosingBytes = 64 << 10;

  const int k_tiles = CeilDiv(all_k_tiles, cluster_size);
  Plan plan{};
  plan.cluster_size = cluster_size;
  plan.tokens = m <= 8 ? 8 : m <= 16 ? 16 : m <= 32 ? 32 : 64;

  // Tiles of equal height that give every block the same number of them.
  const int share = CeilDiv(rows, most_clusters);
  const int rounds = CeilDiv(share, 2 * Plan::kMaxPanelRows);
  plan.panels = is_gated || share > Plan::kMaxPanelRows ? 2 : 1;
  plan.panel_rows = RoundUp(CeilDiv(share, rounds * plan.panels), 8);
  plan.tiles = CeilDiv(rows, plan.panels * plan.panel_rows);
  const int tiles_per_block = CeilDiv(plan.tiles, most_clusters);
  plan.clusters = CeilDiv(plan.tiles, tiles_per_block);

  plan.least_k_tiles = is_fp8 ? Fp8KTilesInFlight(plan.tokens, plan.panels) : 1;
  plan.step_k_tiles = plan.least_k_tiles;
  while (2 * plan.stage_bytes() <= kStageBytes && 4 * plan.step_k_tiles <= k_tiles) {
    plan.step_k_tiles *= 2;
  }
  plan.steps = CeilDiv(k_tiles, plan.step_k_tiles);
  plan.stages = std::clamp(kRingBytes / plan.stage_bytes(), 3, Plan::kMaxStages);
  if (tiles_per_block == 1) plan.stages = std::min(plan.stages, plan.steps);

  const int step_bytes = plan.panels * plan.panel_bytes();
  // Half as much saves a short 8-bit product up to a microsecond, and costs a long one as much.
  const bool is_short = is_scaled && tiles_per_block == 1 &&
                        (plan.tokens >= 32 || plan.steps * step_bytes <= 2 * kPrefetchedBytes);
  plan.prefetched_steps = std::min(plan.steps, kPrefetchedBytes / (is_short ? 2 : 1) / step_bytes);
  plan.closing_steps = kClosingBytes / step_bytes;
  return plan;
}

// Few weights leave a block mostly reading the input, or waiting on one product after another. The
// sum is then split, unless it is so short that launching takes most of the time.
inline Plan PlanStreaming(const Sizes& sizes, int multiprocessors) {
  constexpr int kLeastKTiles = 12;
  const int share = CeilDiv(sizes.rows, multiprocessors);
  if (share <= 8 && sizes.k_tiles >= 4 * kLeastKTiles) {
    // The multiprocessors come in groups that clusters of 4 do not fill.
    return PlanClusters(sizes, multiprocessors * 7 / 32, 4);
  }
  // An fp8 k-tile takes longer, for each token, so splitting pays sooner.
  const int most_share = sizes.m > (sizes.is_fp8 ? 16 : 32) ? 32 : 16;
  const int least_k_tiles = sizes.is_fp8 && sizes.m > 16 ? 8 : kLeastKTiles;
  const int cluster_size = share <= most_share && sizes.k_tiles >= 2 * least_k_tiles ? 2 : 1;
  return PlanClusters(sizes, multiprocessors / cluster_size, cluster_size);
}

}  // namespace infini::ops::gpu::streaming
