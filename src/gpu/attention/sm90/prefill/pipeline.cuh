#pragma once

// What the warps of the Hopper prefill kernel share: its parameters and its shared memory.

#include <cstdint>

#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/tile/schedule.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/sm90/ptx.cuh"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/base/sm90/tensor_map.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

inline constexpr int kWarpgroupQueries = 64;

// fp16 or bf16, which TMA moves alike.
using Element = uint16_t;

struct TicketCounters {
  uint32_t drawn;
  uint32_t clusters_done;
};

struct HopperParams {
  IndexGuard guard;
  CUtensorMap q_map, k_map, v_map;  // As `[entry, head, token, dim]`.
  Attention::Args args;
  Schedule<kWarpgroupQueries> schedule;
  Temperature temperature;
  TicketCounters* tickets;  // Null if each cluster has one tile.
  NanAlarm* alarm;          // Null unless `CanLeakHiddenNans`.
  int cluster_size;         // 1, or 2 blocks that share a tile and each fetch half of its keys.
  int box_keys;             // The keys in one copy, which never crosses a page.
  bool folds_scale;         // `temperature` is all that the products need.
};

// Tiles are announced through a ring. Every thread that writes or reads a stage arrives itself,
// which is the only order that racecheck sees. To make that rare, stages are freed half a ring at a
// time, and a half is longer than any reader can lag behind.
inline constexpr int kTileStages = 16;
inline constexpr int kHalfTileStages = kTileStages / 2;

struct TileStage {
  Tile tile;
  uint32_t ticket;
  bool valid;
  Mbarrier ticket_full;  // Used by the second block of a cluster.
  Mbarrier tile_full;
};

template <typename Shape>
struct HopperShared {
  static_assert(Shape::kStages + 3 <= kHalfTileStages);
  using Queries = SwizzledTile<Element, kWarpgroupQueries, Shape::kHeadDim>;
  using Keys = SwizzledTile<Element, Shape::kBlockKeys, Shape::kHeadDim>;
  using Values = SwizzledTile<Element, Shape::kBlockKeys, Shape::kValueDim>;

  __device__ __forceinline__ void InitBarriers(int cluster_size) {
    for (TileStage& stage : tiles) {
      stage.ticket_full.Init(1);
      stage.tile_full.Init(32);
    }
    for (Mbarrier& empty : tiles_empty) empty.Init(2 * 32 + Shape::kConsumers * kWarpgroupThreads);
    tile_wanted.Init(1);
    v_landed.Init(1);
    for (int i = 0; i < Shape::kConsumers; ++i) {
      q_ring.full[i].Init(1);
      q_ring.empty[i].Init(4);
    }
    for (int i = 0; i < Shape::kStages; ++i) {
      k_ring.full[i].Init(1);
      v_ring.full[i].Init(1);
      k_ring.empty[i].Init(4 * Shape::kConsumers * cluster_size);
      v_ring.empty[i].Init(4 * Shape::kConsumers * cluster_size);
    }
    FenceMbarrierInit();
  }

  // Waits for the tile at `position`. False after the last.
  __device__ __forceinline__ bool AwaitTile(RingCursor position) {
    TileStage& stage = tiles[position.stage];
    stage.tile_full.Wait(position.parity);
    return Uniform(stage.valid) != 0;
  }

  // This thread has read the tile in `stage` for the last time.
  __device__ __forceinline__ void ReleaseTile(int stage) {
    if (stage % kHalfTileStages == kHalfTileStages - 1)
      tiles_empty[stage / kHalfTileStages].Arrive();
  }

  Queries q[Shape::kConsumers];
  Keys k[Shape::kStages];
  Values v[Shape::kStages];
  RingBarriers<Shape::kConsumers> q_ring;
  RingBarriers<Shape::kStages> k_ring, v_ring;
  TileStage tiles[kTileStages];
  Mbarrier tiles_empty[2];
  Mbarrier tile_wanted;
  Mbarrier v_landed;  // For a block of values that must be cleaned before it counts as full.
};

}  // namespace infini::ops::gpu::prefill
