#pragma once

// The warp of the Hopper prefill kernel that draws tickets, announces their tiles and fetches their
// queries.

#include <climits>
#include <cstdint>

#include "gpu/attention/guess.cuh"
#include "gpu/attention/sm90/prefill/pipeline.cuh"
#include "gpu/attention/sm90/prefill/tile_finder.cuh"

namespace infini::ops::gpu::prefill {

// Brings the first 32 lines of a tile's page ids into the L2.
__device__ __forceinline__ void PrefetchPageIds(const HopperParams& params,
                                                const HopperTile& tile) {
  constexpr int kLineIds = 32;
  const unsigned page = params.page_size.Quotient(tile.keys.begin) + threadIdx.x * kLineIds;
  if (page * params.page_size.value() < tile.keys.end) {
    PrefetchIndex(params.args.block_table, tile.sequence.index, page);
  }
}

// The first block of a cluster draws the tickets, and passes them to the second.
template <typename Config>
class TicketDrawer {
 public:
  __device__ __forceinline__ TicketDrawer(const HopperParams& params, HopperShared<Config>& shared)
      : params_(params), shared_(shared) {}

  // Goes before the queries are fetched, which hides the wait for a ticket that is wanted at once.
  __device__ __forceinline__ void Start(const HopperTile& tile) {
    if (Draws() && tile.draw_key < 0) Draw();
  }

  // Looking for a ticket past the last also checks the sequences not yet seen.
  __device__ __forceinline__ int Finish(const HopperTile& tile) {
    if (params_.tickets == nullptr) return INT_MAX;
    TicketStage& stage = shared_.tickets[cursor_.stage];
    const uint32_t parity = cursor_.parity;
    cursor_.Advance(kTileStages);
    if (ClusterRank() != 0) {
      if (threadIdx.x == 0) stage.full.ArriveExpectTx(sizeof(stage.ticket));
      stage.full.Wait(parity);
      return Uniform(static_cast<int>(stage.ticket));
    }
    if (Uniform(tile.draw_key) >= 0) {
      shared_.ticket_wanted.Wait(wanted_parity_);
      wanted_parity_ ^= 1;
      Draw();
    }
    const int ticket = Uniform(static_cast<int>(ClusterCount() + drawn_));
    if (threadIdx.x == 0 && params_.tiling.cluster_size() > 1) {
      StAsync(stage.ticket, ticket, stage.full, 1);
    }
    return ticket;
  }

  // The last cluster to run out of tiles leaves the counters at zero for the next launch.
  __device__ __forceinline__ void ReturnCounters() const {
    if (!Draws() || threadIdx.x != 0) return;
    __threadfence();
    if (atomicInc(&params_.tickets->clusters_done, ClusterCount() - 1) == ClusterCount() - 1) {
      params_.tickets->drawn = 0;
    }
  }

 private:
  __device__ __forceinline__ bool Draws() const {
    return params_.tickets != nullptr && ClusterRank() == 0;
  }

  __device__ __forceinline__ void Draw() {
    if (threadIdx.x == 0) drawn_ = atomicAdd(&params_.tickets->drawn, 1);
  }

  const HopperParams& params_;
  HopperShared<Config>& shared_;
  RingCursor cursor_;
  uint32_t wanted_parity_ = 0;
  uint32_t drawn_ = 0;
};

template <typename Config>
__device__ __forceinline__ void FetchQueries(const HopperParams& params,
                                             HopperShared<Config>& shared, const HopperTile& tile,
                                             uint32_t parity) {
  using Queries = typename HopperShared<Config>::Queries;
  const Packing& packing = params.tiling.packing(tile.is_packed);
  const int rows = packing.num_queries() * packing.num_heads();
  const int entry = params.args.query_offsets ? 0 : static_cast<int>(tile.sequence.index);
#pragma unroll 1
  for (int i = 0; i < Config::kConsumers; ++i) {
    const int strip = tile.first_strip + i;
    const int token = static_cast<int>(tile.sequence.first_query) + packing.FirstQuery(strip);
    const int head = tile.kv_head * params.tiling.group_size() + packing.FirstHead(strip);
    Mbarrier& full = shared.q_ring.full[i];
    shared.q_ring.empty[i].Wait(parity ^ 1);
    if (!ElectOne()) continue;
    if (i >= tile.strips) {
      full.Arrive();
      continue;
    }
    full.ArriveExpectTx(rows * Queries::kBoxes * kSwizzleBytes);
#pragma unroll
    for (int box = 0; box < Queries::kBoxes; ++box) {
      TmaLoad(SharedAddress(shared.q[i].rows[box]), params.q_maps[tile.is_packed ? 1 : 0], full,
              box * kSwizzleColumns<typename Config::Key>, head, token, entry);
    }
  }
}

// Tells the merge whether this block continues a split tile, and which.
__device__ __forceinline__ void PublishFirstTile(const TileParts& parts, const HopperTile& tile) {
  if (static_cast<int>(blockIdx.x) >= parts.blocks()) return;
  auto* const words = reinterpret_cast<uint32_t*>(&parts.first_tile(static_cast<int>(blockIdx.x)));
  for (unsigned i = threadIdx.x; i < sizeof(tile) / sizeof(uint32_t); i += 32) {
    words[i] = reinterpret_cast<const uint32_t*>(&tile)[i];
  }
}

template <typename Config>
__device__ __forceinline__ void ProduceTiles(const HopperParams& params,
                                             HopperShared<Config>& shared) {
  using Shared = HopperShared<Config>;
  shared.plan.Finish(params);
  TileFinder<Config> finder(params, shared.plan);
  TicketDrawer<Config> drawer(params, shared);
  const bool has_works =
      params.max_shares > 1 && params.args.batch <= Shared::BatchPlan::kKeptWorks;
  for (uint32_t count = 0;; ++count) {
    auto& stage = shared.tiles[count % kTileStages];
    HopperTile& tile = stage.tile;
    if (count % kHalfTileStages == 0) {
      shared.tiles_empty[count / kHalfTileStages % 2].Wait(count / kTileStages % 2 ^ 1);
    }
    const bool valid = finder.Next(tile, count == 0 && has_works ? shared.works() : nullptr);
    if (threadIdx.x == 0) {
      stage.valid = valid;
      if (!valid) tile.parts = 1;
    }
    if (valid && threadIdx.x < Shared::kConsumerWarps) {
      stage.common[threadIdx.x] =
          CommonKeys(params.args, tile.sequence, params.tiling.QueryAt(tile, 16 * threadIdx.x),
                     params.tiling.QueryAt(tile, 16 * threadIdx.x + 15));
    }
    if (count == 0) {
      __syncwarp();
      PublishFirstTile(params.parts, tile);
      FenceProxyAsync();  // TMA will overwrite the works.
    }
    stage.tile_full.Arrive();
    if (count == 0) WaitForPreviousKernel();  // With fixed tiles, this warp has not waited yet.
    if (!valid) break;
    const bool ends_ticket = Uniform(tile.ends_ticket) != 0;
    if (ends_ticket) drawer.Start(tile);
    if (params.args.block_table) PrefetchPageIds(params, tile);
    FetchQueries(params, shared, tile, count % 2);
    if (ends_ticket) finder.Take(drawer.Finish(tile));
  }
  drawer.ReturnCounters();
}

}  // namespace infini::ops::gpu::prefill
