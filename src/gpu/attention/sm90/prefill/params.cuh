#pragma once

// What the host tells the Hopper prefill kernel.

#include <cuda.h>

#include <cstdint>

#include "gpu/attention/sm80/tile/schedule.cuh"
#include "gpu/attention/sm90/prefill/mask_spans.cuh"
#include "gpu/attention/sm90/prefill/parts.cuh"
#include "gpu/attention/sm90/prefill/tiling.cuh"
#include "gpu/base/index_guard.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

struct TicketCounters {
  uint32_t drawn;
  uint32_t clusters_done;
};

struct HopperParams {
  Attention::Args args;
  IndexGuard guard;
  Tiling tiling;
  TileOrder order;
  TileParts parts;
  Divisor box_keys;  // The keys in one copy, which never crosses a page.
  Divisor page_size;
  Scoring scoring;  // Unless the cache is fp8.
  MaskSpans mask_spans = {};
  CUtensorMap q_maps[2] = {};          // By `is_packed`, as `[entry, token, head, dim]`.
  CUtensorMap k_map = {}, v_map = {};  // As `[entry, head, token, dim]`.
  TicketCounters* tickets = nullptr;   // Null if each cluster has one tile.
  int max_tiles = 0;                   // Exact for a dense batch.
  int max_shares = 1;                  // With one, no tile is split.
  bool has_fixed_tiles = false;        // Nothing on the device decides them.
  bool redoes_nans = false;            // See redo.cuh.
};

}  // namespace infini::ops::gpu::prefill
