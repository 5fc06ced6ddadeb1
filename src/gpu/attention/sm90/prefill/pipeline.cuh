#pragma once

// The shared memory of the Hopper prefill kernel, and the barriers between its warps.

#include <cstdint>

#include "core/strided.h"
#include "gpu/attention/sm90/prefill/tile_finder.cuh"
#include "gpu/attention/sm90/prefill/tiling.cuh"
#include "gpu/base/sm90/ptx.cuh"
#include "gpu/base/sm90/ring.cuh"

namespace infini::ops::gpu::prefill {

// Tiles are announced through a ring. Every thread that writes or reads a stage arrives itself,
// which is the only order that racecheck sees. To make that rare, stages are freed half a ring at a
// time, and a half is longer than any reader can lag behind.
inline constexpr int kTileStages = 8;
inline constexpr int kHalfTileStages = kTileStages / 2;

template <int kConsumerWarps>
struct TileStage {
  HopperTile tile;
  attention::KeyRange common[kConsumerWarps];  // The keys that all rows of a warp see.
  Mbarrier tile_full;
  bool valid;
};

// On its way to the second block of a cluster.
struct TicketStage {
  Mbarrier full;
  uint32_t ticket;
};

template <typename T, int kRows, int kColumns>
using PaddedTile = SwizzledTile<T, kRows, RoundUp(kColumns, kSwizzleColumns<T>)>;

// Blocks of fp8 values, and after them any of keys, that wait to be widened.
template <typename Config, int kCount = Config::kNarrowStages*(Config::kWidensKeys ? 2 : 1)>
struct NarrowBlocks {
  static_assert(Config::kHeadDim == Config::kValueDim);
  PaddedTile<uint8_t, Config::kBlockKeys, Config::kValueDim> narrow[kCount];
};

template <typename Config>
struct NarrowBlocks<Config, 0> {};

template <typename Config>
struct HopperShared : NarrowBlocks<Config> {
  // The first block of a cluster can draw this many tickets ahead of the second.
  static_assert(Config::kStages + 3 <= kTileStages);
  using Queries = PaddedTile<typename Config::Key, kStripRows, Config::kHeadDim>;
  using Keys = PaddedTile<typename Config::Key, Config::kBlockKeys, Config::kHeadDim>;
  using Values = PaddedTile<typename Config::Value, Config::kBlockKeys, Config::kValueDim>;
  using BatchPlan = typename TileFinder<Config>::BatchPlan;

  static constexpr int kConsumerWarps = 4 * Config::kConsumers;
  // Of the rings that TMA fills.
  static constexpr int kFetchedStages =
      Config::kWidensValues ? Config::kNarrowStages : Config::kStages;
  static_assert(Config::kWidensKeys || kFetchedStages == Config::kStages);
  // Of the two warps that widen, one takes the keys if they need it.
  static constexpr int kValueWideners = Config::kWidensKeys ? 1 : 2;

  __device__ __forceinline__ void InitBarriers(int cluster_size) {
    for (auto& stage : tiles) stage.tile_full.Init(32);
    for (TicketStage& stage : tickets) stage.full.Init(1);
    for (Mbarrier& empty : tiles_empty) empty.Init(32 * (3 + kConsumerWarps));
    ticket_wanted.Init(1);
    const auto init = [](auto& ring, int fillers, int releasers) {
      for (Mbarrier& full : ring.full) full.Init(fillers);
      for (Mbarrier& empty : ring.empty) empty.Init(releasers);
    };
    init(q_ring, 1, 4);
    // A stage that TMA fills is refilled by every block of the cluster, so each must hear that it
    // is free.
    if constexpr (Config::kWidensKeys) {
      init(narrow_k_ring, 1, 32 + cluster_size - 1);
      init(k_ring, 32, kConsumerWarps);
    } else {
      init(k_ring, 1, kConsumerWarps * cluster_size);
    }
    if constexpr (Config::kWidensValues) {
      init(narrow_v_ring, 1, kValueWideners * (32 + cluster_size - 1));
      init(v_ring, kValueWideners * 32, kConsumerWarps);
    } else {
      init(v_ring, 1, kConsumerWarps * cluster_size);
      for (Mbarrier& landed : edge_landed) landed.Init(1);
    }
    FenceMbarrierInit();
  }

  // Until the first queries are fetched, their memory holds what the plan found.
  __device__ __forceinline__ Work* works() {
    static_assert(BatchPlan::kKeptWorks * sizeof(Work) <= sizeof(q));
    return reinterpret_cast<Work*>(q);
  }

  // Waits for the tile at `position`. False after the last.
  __device__ __forceinline__ bool AwaitTile(RingCursor position) {
    auto& stage = tiles[position.stage];
    stage.tile_full.Wait(position.parity);
    return Uniform(stage.valid) != 0;
  }

  // This thread has read the tile in `stage` for the last time.
  __device__ __forceinline__ void ReleaseTile(int stage) {
    if (stage % kHalfTileStages == kHalfTileStages - 1)
      tiles_empty[stage / kHalfTileStages].Arrive();
  }

  // Calls `step(tile, first_key)` for every block of keys of every tile. A tile that sees no key
  // still has one block, all hidden, so that consumers need no special case.
  template <typename Step>
  __device__ __forceinline__ void ForEachBlock(Step step) {
    for (RingCursor position; AwaitTile(position); position.Advance(kTileStages)) {
      HopperTile& tile = tiles[position.stage].tile;
      const int end_key = tile.keys.end;
      int key = tile.keys.begin;
#pragma unroll 1
      do {
        step(tile, key);
        key += Config::kBlockKeys;
      } while (key < end_key);
      ReleaseTile(position.stage);
    }
  }

  Queries q[Config::kConsumers];
  Keys k[Config::kStages];
  Values v[Config::kStages];
  RingBarriers<Config::kConsumers> q_ring;
  RingBarriers<Config::kStages> k_ring, v_ring;
  RingBarriers<kFetchedStages> narrow_k_ring, narrow_v_ring;
  // For blocks of values that must be cleaned before they count as full.
  Mbarrier edge_landed[Config::kStages];
  TileStage<kConsumerWarps> tiles[kTileStages];
  Mbarrier tiles_empty[2];
  TicketStage tickets[kTileStages];
  Mbarrier ticket_wanted;
  BatchPlan plan;
};

}  // namespace infini::ops::gpu::prefill
