#pragma once

// The three warps that feed the Hopper prefill kernel: one draws tiles and fetches their queries,
// one fetches keys and one values.

#include <climits>
#include <cstdint>

#include "gpu/attention/sm90/prefill/pipeline.cuh"

namespace infini::ops::gpu::prefill {

// The first block of a cluster draws the ticket and passes it to the second.
template <typename Shape>
__device__ __forceinline__ int DrawTicket(const HopperParams& params, HopperShared<Shape>& shared,
                                          uint32_t count) {
  TileStage& stage = shared.tiles[count % kTileStages];
  const bool first_lane = threadIdx.x % 32 == 0;
  if (ClusterRank() != 0) {
    if (first_lane) stage.ticket_full.ArriveExpectTx(sizeof(stage.ticket));
    stage.ticket_full.Wait(count / kTileStages % 2);
    return stage.ticket;
  }
  shared.tile_wanted.Wait(count % 2);
  uint32_t ticket = 0;
  if (first_lane) {
    ticket = ClusterCount() + atomicAdd(&params.tickets->drawn, 1);
    if (params.cluster_size > 1) StAsync(stage.ticket, ticket, stage.ticket_full, 1);
  }
  return __shfl_sync(kAllLanes, ticket, 0);
}

// The last cluster to run out of tiles leaves the counters at zero for the next launch.
__device__ __forceinline__ void ReturnCounters(TicketCounters& tickets) {
  __threadfence();
  if (atomicInc(&tickets.clusters_done, ClusterCount() - 1) == ClusterCount() - 1)
    tickets.drawn = 0;
}

template <typename Shape>
__device__ __forceinline__ void FetchQueries(const HopperParams& params,
                                             HopperShared<Shape>& shared, const Tile& tile,
                                             uint32_t parity) {
  using Queries = typename HopperShared<Shape>::Queries;
  const int entry = params.args.query_offsets ? 0 : static_cast<int>(tile.sequence.index);
#pragma unroll 1
  for (int i = 0; i < Shape::kConsumers; ++i) {
    const Strip strip = params.schedule.StripOf(tile, ClusterRank() * Shape::kConsumers + i);
    const int token = static_cast<int>(tile.sequence.first_query + strip.first_query);
    shared.q_ring.empty[i].Wait(parity ^ 1);
    if (ElectOne()) {
      shared.q_ring.full[i].ArriveExpectTx(sizeof(Queries));
#pragma unroll
      for (int box = 0; box < Queries::kBoxes; ++box) {
        TmaLoad(SharedAddress(shared.q[i].rows[box]), params.q_map, shared.q_ring.full[i],
                box * kSwizzleColumns<Element>, token, strip.head, entry);
      }
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void ProduceTiles(const HopperParams& params,
                                             HopperShared<Shape>& shared) {
  const bool first_lane = threadIdx.x % 32 == 0;
  Cursor cursor;
  int ticket = ClusterIndex();
  for (uint32_t count = 0;; ++count) {
    TileStage& stage = shared.tiles[count % kTileStages];
    if (count % kHalfTileStages == 0) {
      shared.tiles_empty[count / kHalfTileStages % 2].Wait(count / kTileStages % 2 ^ 1);
    }
    const bool valid = params.schedule.Find(params.args, params.guard, ticket, cursor, stage.tile);
    __syncwarp();
    if (first_lane) {
      if (valid) stage.tile.keys.begin -= stage.tile.keys.begin % params.box_keys;
      stage.valid = valid;
    }
    stage.tile_full.Arrive();
    __syncwarp();
    if (!valid) break;
    FetchQueries(params, shared, stage.tile, count % 2);
    // Looking for a ticket past the last also checks the sequences not yet seen.
    ticket = params.tickets == nullptr ? INT_MAX : DrawTicket(params, shared, count);
  }
  if (params.tickets != nullptr && first_lane && ClusterRank() == 0) {
    ReturnCounters(*params.tickets);
  }
}

// Where 32 consecutive boxes of keys or values start in their tensor map, one to a lane.
struct Boxes {
  int entry = -1;  // Outside the tensor, so it reads as zeros.
  int token = 0;
  int first_lane = 32;  // Has the first box not yet fetched.
};

// With `marks`, the lane that next signals a full stage marks the tile if a page is bad.
__device__ __forceinline__ Boxes LocateBoxes(const HopperParams& params, Tile& tile,
                                             attention::KeyRange wanted, int first_key,
                                             bool marks) {
  const int key = first_key + threadIdx.x % 32 * params.box_keys;
  Boxes boxes;
  boxes.first_lane = 0;
  bool is_bad = false;
  if (max(key, wanted.begin) < min(key + params.box_keys, wanted.end)) {
    const attention::KeyPlace place = params.args.Locate(tile.sequence, key);
    if (place.bad) {
      params.guard.Report(place.bad);
      is_bad = true;
    } else {
      boxes.entry = static_cast<int>(place.entry);
      boxes.token = static_cast<int>(place.token);
    }
  }
  if (__any_sync(kAllLanes, is_bad) && marks && ElectOne()) tile.has_bad_page = true;
  return boxes;
}

// With `multicast` each block of the cluster fetches every second box, for both.
template <int kRows, int kColumns>
__device__ __forceinline__ void FetchBlock(SwizzledTile<Element, kRows, kColumns>& block,
                                           const CUtensorMap& map, Mbarrier& full, Boxes boxes,
                                           int box_keys, int head, bool multicast) {
  if (ElectOne()) full.ArriveExpectTx(sizeof(block));
#pragma unroll 1
  for (int i = multicast ? ClusterRank() : 0; i * box_keys < kRows; i += multicast ? 2 : 1) {
    const int entry = __shfl_sync(kAllLanes, boxes.entry, boxes.first_lane + i);
    const int token = __shfl_sync(kAllLanes, boxes.token, boxes.first_lane + i);
    if (ElectOne()) {
#pragma unroll
      for (int box = 0; box < kColumns / kSwizzleColumns<Element>; ++box) {
        const uint32_t address = SharedAddress(block.rows[box][i * box_keys]);
        if (multicast) {
          TmaLoadMulticast(address, map, full, 0b11, box * kSwizzleColumns<Element>, token, head,
                           entry);
        } else {
          TmaLoad(address, map, full, box * kSwizzleColumns<Element>, token, head, entry);
        }
      }
    }
  }
}

// Zeroes the rows outside `[begin, end)`: they may hold NaN, which a weight of 0 does not hide.
template <int kRows, int kColumns>
__device__ __forceinline__ void KeepRows(SwizzledTile<Element, kRows, kColumns>& block, int begin,
                                         int end) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = lane / 8; row < kRows; row += 4) {
    if (row >= begin && row < end) continue;
#pragma unroll
    for (auto& box : block.rows) box[row][lane % 8] = {};
  }
  FenceProxyAsync();
  __syncwarp();
}

// Fetches the keys, or the values, of every tile. A tile that sees no key still has one block, all
// hidden, so that consumers need no special case.
template <bool kValues, typename Shape>
__device__ __forceinline__ void ProduceBlocks(const HopperParams& params,
                                              HopperShared<Shape>& shared) {
  const int block_boxes = Shape::kBlockKeys / params.box_keys;
  RingBarriers<Shape::kStages>& ring = kValues ? shared.v_ring : shared.k_ring;
  RingCursor cursor;
  uint32_t landed_parity = 0;
  for (RingCursor position; shared.AwaitTile(position); position.Advance(kTileStages)) {
    Tile& tile = shared.tiles[position.stage].tile;
    const attention::KeyRange readable = params.args.VisibleKeys(tile.sequence);
    const int end_key = tile.keys.end;
    int key = tile.keys.begin;
    Boxes boxes;
    do {
      // Reading the page table takes about as long as a step, so the lanes look several ahead.
      if (boxes.first_lane + block_boxes > 32) {
        boxes =
            LocateBoxes(params, tile, {readable.begin, min(readable.end, end_key)}, key, !kValues);
      }
      const int next_key = key + Shape::kBlockKeys;
      if (!kValues && next_key >= end_key && ElectOne()) shared.tile_wanted.Arrive();
      ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Mbarrier& full = ring.full[cursor.stage];
      const bool multicast = params.cluster_size > 1;
      if constexpr (!kValues) {
        FetchBlock(shared.k[cursor.stage], params.k_map, full, boxes, params.box_keys, tile.kv_head,
                   multicast);
      } else if (key >= readable.begin && next_key <= readable.end) {
        FetchBlock(shared.v[cursor.stage], params.v_map, full, boxes, params.box_keys, tile.kv_head,
                   multicast);
      } else {
        FetchBlock(shared.v[cursor.stage], params.v_map, shared.v_landed, boxes, params.box_keys,
                   tile.kv_head, false);
        shared.v_landed.Wait(landed_parity);
        landed_parity ^= 1;
        KeepRows(shared.v[cursor.stage], readable.begin - key, readable.end - key);
        if (ElectOne()) full.Arrive();
      }
      boxes.first_lane += block_boxes;
      cursor.Advance(Shape::kStages);
      key = next_key;
    } while (key < end_key);
    shared.ReleaseTile(position.stage);
  }
}

}  // namespace infini::ops::gpu::prefill
