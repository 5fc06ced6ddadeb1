#pragma once

// `linear` and the 8-bit products for up to 64 rows at the speed of memory. Weights take the 64-row
// side of `wgmma`, and tokens its narrow side. One block per multiprocessor walks its tiles of
// weights: a producer thread streams them, with the matching input, through a ring in shared
// memory, and a consumer warpgroup multiplies. With few weights, the blocks of a cluster share one
// tile's sum. Where fp8's scales change along the sum, one more warp brings those of each k-tile.
//
// Memory is kept busy between kernels as well: a block lets the next kernel move in shortly before
// it ends, and begins by prefetching weights to L2 while the kernels before it finish.

#include <algorithm>
#include <cstdint>

#include "gpu/product/layout.h"
#include "gpu/product/sm90/streaming/problem.cuh"
#include "gpu/product/sm90/streaming/sums.cuh"

namespace infini::ops::gpu::streaming {

template <int kPanels>
__device__ __forceinline__ void Produce(const Problem& problem, Barriers& barriers) {
  RingCursor cursor;
  const Plan& plan = problem.plan;
  const Steps steps(problem);
  for (int step = steps.first; step < steps.first + plan.prefetched_steps; ++step) {
    for (int panel = 0; panel < kPanels; ++panel) {
      TmaPrefetch(problem.whole.weights, 0, problem.FirstRow(FirstTile(), panel),
                  step * plan.step_k_tiles);
    }
  }
  // Between them the blocks prefetch the input too, or all would miss each part of it at once.
  if (FirstTile() < plan.steps) {
    TmaPrefetch(problem.whole.input, 0, 0, (steps.first + FirstTile()) * plan.step_k_tiles);
  }
  WaitForPreviousKernel();

  for (int tile = FirstTile(); tile < plan.tiles; tile += plan.clusters) {
    const auto fetch = [&](const Maps& maps, int k_tile, int count) {
      barriers.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Mbarrier& full = barriers.full[cursor.stage];
      full.ArriveExpectTx((kPanels * plan.panel_rows + plan.tokens) * count * kSwizzleBytes);
      uint32_t address = StageAddress(plan, cursor);
      for (int panel = 0; panel < kPanels; ++panel, address += plan.panel_bytes()) {
        TmaLoad(address, maps.weights, full, 0, problem.FirstRow(tile, panel), k_tile,
                CachePolicy::kEvictFirst);
      }
      TmaLoad(address, maps.input, full, 0, 0, k_tile, CachePolicy::kEvictNormal);
      cursor.Advance(plan.stages);
    };
    const bool is_last_tile = tile + plan.clusters >= plan.tiles;
    for (int step = steps.first; step < steps.end; ++step) {
      if (is_last_tile && step + plan.closing_steps >= steps.end) AllowNextKernel();
      fetch(problem.whole, step * plan.step_k_tiles, plan.step_k_tiles);
    }
    if (steps.has_tail) fetch(problem.tail, 0, plan.least_k_tiles);
  }
}

// Tensor cores truncate their sums, so each stage has sums of its own, which are then added in
// fp32. They keep so few bits of an fp8 sum that it gets new ones for each k-tile.
template <typename Input, int kTokens, int kPanels>
__device__ __forceinline__ void Consume(const Problem& problem, Barriers& barriers) {
  using TileSums = Sums<Input, kTokens, kPanels>;
  const Plan& plan = problem.plan;
  const Steps steps(problem);
  RingCursor cursor;
  WaitForPreviousKernel();
  for (int tile = FirstTile(); tile < plan.tiles; tile += plan.clusters) {
    TileSums sums;
    sums.Start(problem, tile, /*is_first_part=*/steps.first == 0);
    for (int step = 0; step < steps.count() + steps.has_tail; ++step, cursor.Advance(plan.stages)) {
      const int k_tiles = step < steps.count() ? plan.step_k_tiles : plan.least_k_tiles;
      barriers.full[cursor.stage].Wait(cursor.parity);
      sums.AddStage(problem, cursor, k_tiles, [&] {
        if (HasScaleRing<Input>(problem) || Lane() == 0) barriers.empty[cursor.stage].Arrive();
      });
    }
    if (plan.cluster_size == 1) {
      sums.Store(problem, tile);
    } else {
      sums.StoreAcrossCluster(problem);
    }
  }
}

template <typename Input, int kTokens, int kPanels>
__global__ void __launch_bounds__(kThreads<Input>)
    StreamingProductKernel(const __grid_constant__ Problem problem) {
  __shared__ Barriers barriers;
  if (threadIdx.x == 0) {
    // Every thread that writes or reads scales arrives itself, which is the only order that
    // racecheck sees.
    const bool has_scales = HasScaleRing<Input>(problem);
    for (int stage = 0; stage < Plan::kMaxStages; ++stage) {
      barriers.full[stage].Init(has_scales ? 1 + 32 : 1);
      barriers.empty[stage].Init(has_scales ? kConsumerThreads : kConsumerWarps);
    }
    FenceMbarrierInit();
  } else if (threadIdx.x == kConsumerThreads) {
    PrefetchTensorMap(problem.whole.weights);
    PrefetchTensorMap(problem.whole.input);
  }
  __syncthreads();

  if (UniformWarpIndex() == kConsumerWarps) {
    // The other lanes must exit. If they run on, they overwrite the producer's uniform registers.
    if (ElectOne()) Produce<kPanels>(problem, barriers);
    return;
  }
  if constexpr (kIsFp8<Input>) {
    if (UniformWarpIndex() > kConsumerWarps) {
      if (problem.has_depth_scales) ScaleProducer<kTokens, kPanels>(problem).Run(barriers);
      return;
    }
  }
  Consume<Input, kTokens, kPanels>(problem, barriers);
}

template <typename Input, int kTokens = 8>
auto KernelFor(const Plan& plan) {
  if constexpr (kTokens < kFewRows) {
    if (plan.tokens > kTokens) return KernelFor<Input, 2 * kTokens>(plan);
  }
  return plan.panels == 1 ? StreamingProductKernel<Input, kTokens, 1>
                          : StreamingProductKernel<Input, kTokens, 2>;
}

// Describes `k_tiles` of `terms` terms each, from term `first` on.
template <typename Input>
bool Encode(Maps& maps, const Problem& problem, std::int64_t first, int terms,
            const TensorMapAxis& k_tiles) {
  const Product::Args& args = problem.args;
  return EncodeTensorMap<Input>(
             maps.weights, args.b.At<const Input>(0, first, 0), terms,
             {{args.n, args.b.column_stride, problem.plan.panel_rows}, k_tiles}) &&
         EncodeTensorMap<Input>(maps.input, args.a.At<const Input>(0, 0, first), terms,
                                {{args.m, args.a.row_stride, problem.plan.tokens}, k_tiles});
}

template <typename Input>
std::size_t SharedBytesOf(const Plan& plan) {
  const int rows = plan.panels * Plan::kMaxPanelRows;
  const int scales = kIsFp8<Input> ? plan.stages * plan.step_k_tiles * (rows + plan.tokens) : 0;
  return std::max(plan.ring_bytes() + sizeof(float) * scales, sizeof(float) * rows * plan.tokens);
}

// Each source file beside this one instantiates it for its own types.
template <typename Input>
bool LaunchStreaming(const Context& context, const Product::Args& args) {
  constexpr int kDepth = kSwizzleColumns<Input>;
  if (args.m > kFewRows || !IsVectorLinear(args) || args.k < kDepth || args.epilogue.alpha != 1 ||
      args.out.column_stride != 1 || std::max(args.n, args.k) > INT32_MAX / 2 ||
      (sizeof(Input) == 1 && !HasAtMostBias(args.epilogue))) {
    return false;
  }
  const auto k_tiles = static_cast<int>(args.k / kDepth), tail = static_cast<int>(args.k % kDepth);
  const Plan plan = PlanStreaming({static_cast<int>(args.m), static_cast<int>(args.n), k_tiles,
                                   args.epilogue.is_gated, sizeof(Input) == 1, kIsFp8<Input>},
                                  FactsOf(context).multiprocessors);
  Problem problem{};
  problem.plan = plan;
  problem.has_tail = tail > 0;
  problem.has_depth_scales = (args.a.scales.depth_stride | args.b.scales.depth_stride) != 0;
  problem.columns = static_cast<int>(args.OutColumns());
  problem.k_tiles = k_tiles;
  problem.all_steps = CeilDiv(k_tiles, plan.step_k_tiles);
  problem.args = args;
  if (!Encode<Input>(problem.whole, problem, 0, kDepth, {k_tiles, kDepth, plan.step_k_tiles}) ||
      (tail > 0 &&
       !Encode<Input>(problem.tail, problem, args.k - tail, tail, {1, 0, plan.least_k_tiles}))) {
    return false;
  }
  Launch(context, KernelFor<Input>(plan),
         {dim3(plan.clusters * plan.cluster_size), kThreads<Input>, SharedBytesOf<Input>(plan),
          dim3(plan.cluster_size)},
         problem);
  return true;
}

}  // namespace infini::ops::gpu::streaming
