#pragma once

// What the warps of the Hopper prefill kernel share: its parameters and its shared memory.

#include <cstdint>

#include "gpu/index_guard.h"
#include "gpu/nvidia/prefill/schedule.cuh"
#include "gpu/nvidia/prefill/softmax.cuh"
#include "gpu/nvidia/sm90/ptx.cuh"
#include "gpu/nvidia/sm90/tensor_map.cuh"
#include "ops/attention.h"

namespace infini::ops::gpu::prefill {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupQueries = 64;
inline constexpr int kSlabRowBytes = 2 * kSlabColumns;

struct HopperParams {
  IndexGuard guard;
  CUtensorMap q_map, k_map, v_map;  // As `[entry, head, token, dim]`.
  Attention::Args args;
  Schedule<kWarpgroupQueries> schedule;
  Temperature temperature;
  uint32_t* counters;  // Tickets drawn and clusters done. Null if each cluster has one tile.
  int cluster_size;    // 1, or 2 blocks that share a tile and each fetch half of its keys.
  int box_keys;        // The keys in one copy, which never crosses a page.
};

/// `kRows` rows of `kColumns` 16-bit elements as TMA lays them out: swizzled slabs, side by side.
template <int kRows, int kColumns>
struct alignas(1024) Slabs {
  static_assert(kRows % 8 == 0 && kColumns % kSlabColumns == 0);
  static constexpr int kCount = kColumns / kSlabColumns;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

  /// The offset of `column` before the swizzle, which is what a `wgmma` descriptor takes.
  __device__ static constexpr int ColumnOffset(int column) {
    return column / kSlabColumns * kSlabBytes + column % kSlabColumns * 2;
  }

  uint4 rows[kCount][kRows][kSlabRowBytes / sizeof(uint4)];
};

/// A place in a ring of buffers, and the parity of the lap.
template <int kSize>
struct RingPosition {
  __device__ __forceinline__ void Advance() {
    if (++slot == kSize) {
      slot = 0;
      parity ^= 1;
    }
  }

  int slot = 0;
  uint32_t parity = 0;
};

template <int kSize>
struct RingBarriers {
  Mbarrier full[kSize];
  Mbarrier empty[kSize];
};

/// Tiles are announced through a ring with no `empty` barriers. None are needed: a tile is drawn
/// only as the keys of the one before run out, so no reader lags by more than the stages plus 3.
inline constexpr int kTileSlots = 8;

struct TileSlot {
  Tile tile;
  uint32_t ticket;
  bool valid;
  Mbarrier ticket_full;  // Used by the second block of a cluster.
  Mbarrier tile_full;
};

template <typename Shape>
struct HopperShared {
  static_assert(Shape::kStages + 3 <= kTileSlots);
  using Queries = Slabs<kWarpgroupQueries, Shape::kHeadDim>;
  using Keys = Slabs<Shape::kBlockKeys, Shape::kHeadDim>;
  using Values = Slabs<Shape::kBlockKeys, Shape::kValueDim>;

  __device__ __forceinline__ void InitBarriers(int cluster_size) {
    for (TileSlot& slot : tiles) {
      slot.ticket_full.Init(1);
      slot.tile_full.Init(1);
    }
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

  /// Waits for the tile at `position`. False after the last.
  __device__ __forceinline__ bool AwaitTile(RingPosition<kTileSlots> position) {
    TileSlot& slot = tiles[position.slot];
    slot.tile_full.Wait(position.parity);
    return Uniform(slot.valid) != 0;
  }

  Queries q[Shape::kConsumers];
  Keys k[Shape::kStages];
  Values v[Shape::kStages];
  RingBarriers<Shape::kConsumers> q_ring;
  RingBarriers<Shape::kStages> k_ring, v_ring;
  TileSlot tiles[kTileSlots];
  Mbarrier tile_wanted;
  Mbarrier v_landed;  // For a block of values that must be cleaned before it counts as full.
};

}  // namespace infini::ops::gpu::prefill
