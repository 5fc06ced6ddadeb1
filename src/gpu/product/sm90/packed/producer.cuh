#pragma once

// What brings the weights and the input of Hopper's packed product: one thread prefetches the first
// of them, and another fills the ring.

#include <cstdint>

#include "gpu/base/sm90/bulk_copy.cuh"
#include "gpu/base/sm90/cluster.cuh"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/product/sm80/packed/work.cuh"

namespace infini::ops::gpu::packed {

using Barriers = RingBarriers<kMaxStages>;

// Calls `visit(bytes into the stage's weights, address)` for the panel's tile `tile` of each strip.
template <typename Visit>
__device__ __forceinline__ void ForEachStrip(const Problem& problem, const Work& work, int tile,
                                             const Visit& visit) {
  const int tile_bytes = problem.args.b.format.tile_bytes;
  const int room = problem.plan.depth_warps * tile_bytes;
  const char* first = work.Strips() + std::int64_t{tile} * tile_bytes;
#pragma unroll 1
  for (int half = 0; half < problem.plan.strips; half += work.OutStrips()) {
    const char* strip = first;
#pragma unroll 1
    for (int i = half; i < half + work.strips; ++i, strip += problem.strip_bytes) {
      visit(i * room, strip);
    }
    first += work.UpBytes();
  }
}

// Keeps memory busy while the previous kernel ends.
__device__ __forceinline__ void PrefetchFirstSteps(const Problem& problem,
                                                   const CUtensorMap& input) {
  const Plan& plan = problem.plan;
  const Part part(plan, HardwareCluster::Rank());
  const Work work(problem, HardwareCluster::Index());
  const int tiles = min(part.tiles, plan.prefetched_steps * plan.depth_warps);
  const int bytes = tiles * problem.args.b.format.tile_bytes;
  ForEachStrip(problem, work, part.first_tile,
               [&](int, const char* address) { BulkPrefetch(address, bytes); });
  // Between them the blocks prefetch the input too, or all would miss each part of it at once.
  if (const int tile = HardwareCluster::Index() * plan.depth_warps; tile < part.tiles) {
    TmaPrefetch(input, 0, 0, kInputRowsPerTile * (part.first_tile + tile));
  }
}

// `input` is `[64 columns, token, column]`, so one copy brings all of a step.
__device__ __forceinline__ void Produce(const Problem& problem, const CUtensorMap& input,
                                        Barriers& barriers) {
  const Plan& plan = problem.plan;
  const Part part(plan, HardwareCluster::Rank());
  const uint32_t ring = SharedAddress(RingMemory());
  const int works = plan.panels * plan.token_tiles;
  const CachePolicy policy =
      plan.token_tiles == 1 ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal;
  RingCursor cursor;
  for (int index = HardwareCluster::Index(); index < works; index += plan.clusters) {
    if (problem.args.groups.is_ragged) WaitForPreviousKernel();
    const Work work(problem, index);
    if (work.tokens.rows == 0) continue;
    if (work.tokens.is_padding) {  // One stage, for its zeros to pass through.
      barriers.empty[cursor.stage].Wait(cursor.parity ^ 1);
      barriers.full[cursor.stage].Arrive();
      cursor.Advance(plan.stages);
      continue;
    }
    const int strips = problem.args.epilogue.is_gated ? 2 * work.strips : work.strips;
    const int closing_tiles =
        index + plan.clusters < works ? 0 : plan.closing_steps * plan.depth_warps;
    WaitForPreviousKernel();
    for (int done = 0; done < part.tiles; done += plan.depth_warps) {
      if (done + closing_tiles >= part.tiles) AllowNextKernel();
      const int tile = part.first_tile + done;
      const int bytes = min(plan.depth_warps, part.tiles - done) * problem.args.b.format.tile_bytes;
      const uint32_t stage = ring + cursor.stage * plan.stage_bytes;
      Mbarrier& full = barriers.full[cursor.stage];
      barriers.empty[cursor.stage].Wait(cursor.parity ^ 1);
      full.ArriveExpectTx(plan.input_bytes() + strips * bytes);
      TmaLoad(stage, input, full, 0, static_cast<int>(work.tokens.first_row),
              kInputRowsPerTile * tile, CachePolicy::kEvictNormal);
      ForEachStrip(problem, work, tile, [&](int offset, const char* address) {
        BulkLoad(stage + plan.input_bytes() + offset, address, bytes, full, policy);
      });
      cursor.Advance(plan.stages);
    }
  }
  AllowNextKernel();
}

}  // namespace infini::ops::gpu::packed
