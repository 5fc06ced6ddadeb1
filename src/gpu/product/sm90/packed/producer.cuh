#pragma once

// What brings the weights and the input of Hopper's packed product: one thread prefetches the first
// of them, and another fills the ring.

#include <cstdint>

#include "gpu/base/sm90/bulk_copy.cuh"
#include "gpu/base/sm90/cluster.cuh"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/product/sm80/packed/work.cuh"

namespace infini::ops::gpu::packed {

// With ragged groups, a work's first stage also tells its place. If every warp looked that up, each
// work would take a microsecond longer on an H100.
struct Barriers : RingBarriers<kMaxStages> {
  __device__ __forceinline__ WorkPlace PlaceAt(RingCursor cursor) {
    full[cursor.stage].Wait(cursor.parity);
    const Place& place = places[cursor.stage];
    return {{Uniform(place.group), Uniform(place.first_row), Uniform(place.rows),
             Uniform(place.is_padding) != 0},
            Uniform(place.panel)};
  }

  struct Place {
    int group, first_row, rows, is_padding, panel;
  } places[kMaxStages];
};

// Where a work's strips are in memory and in a stage. The producer has about a microsecond for a
// step, in which it can issue some 200 instructions, so all that can be is worked out beforehand.
class StripCursor {
 public:
  __device__ __forceinline__ StripCursor(const Problem& problem, const Work& work, int tile)
      : problem_(problem),
        first_(work.Strips() + std::int64_t{tile} * problem.args.b.format.tile_bytes),
        up_bytes_(work.UpBytes()),
        step_bytes_(problem.plan.depth_warps * problem.args.b.format.tile_bytes),
        up_offset_(work.OutStrips() * step_bytes_),
        strips_(work.strips) {
    asm volatile("" : "+l"(first_), "+l"(up_bytes_));  // Or each step would work them out again.
  }

  // Calls `visit(offset, address)` for each strip's next step. The offsets count from `offset`.
  template <typename Visit>
  __device__ __forceinline__ void Step(uint32_t offset, const Visit& visit) {
    const auto visit_half = [&](uint32_t at, const char* strip) {
#pragma unroll 4
      for (int i = 0; i < strips_; ++i, at += step_bytes_, strip += problem_.strip_bytes) {
        visit(at, strip);
      }
    };
    visit_half(offset, first_);
    if (problem_.has_halves) visit_half(offset + up_offset_, first_ + up_bytes_);
    first_ += step_bytes_;
  }

 private:
  const Problem& problem_;
  const char* first_;
  std::int64_t up_bytes_;
  int step_bytes_;  // Of one strip.
  int up_offset_;
  int strips_;
};

// Keeps memory busy while the previous kernel ends. A warp calls it.
__device__ __forceinline__ void PrefetchFirstSteps(const Problem& problem,
                                                   const CUtensorMap& input) {
  const Plan& plan = problem.plan;
  const Part part(plan, HardwareCluster::Rank());
  const Work work(problem, PlaceOf(problem, HardwareCluster::Index()));
  if (work.tokens.rows == 0 || work.tokens.is_padding) return;
  work.PrefetchEpilogue();
  if (!ElectOne()) return;
  const int tiles = min(part.tiles, plan.prefetched_steps * plan.depth_warps);
  const int bytes = tiles * problem.args.b.format.tile_bytes;
  StripCursor(problem, work, part.first_tile).Step(0, [&](uint32_t, const char* address) {
    BulkPrefetch(address, bytes);
  });
  // Between them the blocks prefetch the input too, or all would miss each part of it at once.
  if (const int tile = HardwareCluster::Index() * plan.depth_warps;
      tile < part.tiles && !problem.args.groups.is_ragged) {
    TmaPrefetch(input, 0, 0, kInputRowsPerTile * (part.first_tile + tile));
  }
}

// One thread. `input` is `[64 columns, token, column]`, so one copy brings all of a step.
__device__ __forceinline__ void LoadWork(const Problem& problem, const WorkPlace& place,
                                         bool is_last, const CUtensorMap& input, Barriers& barriers,
                                         uint32_t ring, RingCursor cursor) {
  const Plan& plan = problem.plan;
  const Work work(problem, place);
  if (const RowTile& tokens = place.tokens; problem.args.groups.is_ragged) {
    barriers.empty[cursor.stage].Wait(cursor.parity ^ 1);
    barriers.places[cursor.stage] = {static_cast<int>(tokens.group),
                                     static_cast<int>(tokens.first_row),
                                     static_cast<int>(tokens.rows), tokens.is_padding, place.panel};
    // Padding takes one stage, for its zeros to pass through.
    if (tokens.is_padding || tokens.rows == 0) return barriers.full[cursor.stage].Arrive();
  }
  const Part part(plan, HardwareCluster::Rank());
  StripCursor weights(problem, work, part.first_tile);
  const CachePolicy policy =
      plan.reads_weights_once ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal;
  const int strips = problem.has_halves ? 2 * work.strips : work.strips;
  const int closing_tiles = is_last ? plan.closing_steps * plan.depth_warps : 0;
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
    weights.Step(stage + plan.input_bytes(), [&](uint32_t shared, const char* address) {
      BulkLoad(shared, address, bytes, full, policy);
    });
    cursor.Advance(plan.stages);
  }
}

// A warp finds each work, and one of its lanes loads it.
__device__ __forceinline__ void Produce(const Problem& problem, const CUtensorMap& input,
                                        Barriers& barriers) {
  const int clusters = problem.plan.clusters;
  const uint32_t ring = SharedAddress(Kept(RingMemory()));
  if (problem.args.groups.is_ragged) WaitForPreviousKernel();
  RingCursor cursor;
  for (int index = HardwareCluster::Index();; index += clusters) {
    const WorkPlace place = PlaceOf(problem, index);
    const bool is_last = index + clusters >= problem.plan.panels * problem.plan.token_tiles ||
                         place.tokens.rows == 0;
    if ((index >= clusters || problem.args.groups.is_ragged) && !place.tokens.is_padding &&
        place.tokens.rows > 0) {
      Work(problem, place).PrefetchEpilogue();
    }
    __syncwarp();
    if (ElectOne()) LoadWork(problem, place, is_last, input, barriers, ring, cursor);
    // The other lanes must wait. If they run on, they overwrite that one's uniform registers.
    __syncwarp();
    if (is_last) break;
    const int steps =
        place.tokens.is_padding ? 1 : CeilDiv(problem.plan.part_tiles, problem.plan.depth_warps);
    const int laps = (cursor.stage + steps) / problem.plan.stages;
    cursor = {cursor.stage + steps - laps * problem.plan.stages, cursor.parity ^ laps % 2};
  }
  AllowNextKernel();
}

}  // namespace infini::ops::gpu::packed
