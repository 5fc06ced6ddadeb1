#pragma once

// `linear` and the 8-bit products for up to 64 rows at the speed of memory. Weights take the 64-row
// side of `wgmma`, and tokens its narrow side. One block per multiprocessor walks its tiles of
// weights: a producer thread streams them, with the matching input, through a ring in shared
// memory, and a consumer warpgroup multiplies. With few weights, the blocks of a cluster share one
// tile's sum.
//
// Memory is kept busy between kernels as well: a block lets the next kernel move in shortly before
// it ends, and begins by prefetching weights to L2 while the kernels before it finish.

#include <algorithm>
#include <cstdint>
#include <type_traits>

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
    const auto fetch = [&](const Maps& maps, int k_tile, int bytes) {
      barriers.empty[cursor.stage].Wait(cursor.parity ^ 1);
      Mbarrier& full = barriers.full[cursor.stage];
      full.ArriveExpectTx(bytes);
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
      fetch(problem.whole, step * plan.step_k_tiles, plan.stage_bytes());
    }
    if (steps.has_tail) fetch(problem.tail, 0, plan.stage_bytes() / plan.step_k_tiles);
  }
}

// Tensor cores truncate their sums, so each stage has sums of its own, which are then added in
// fp32. They keep so few bits of an fp8 sum that it gets new ones for each k-tile.
template <typename Input, int kTokens, int kPanels>
__device__ __forceinline__ void Consume(const Problem& problem, Barriers& barriers) {
  using TileSums = Sums<Input, kTokens, kPanels>;
  const Plan& plan = problem.plan;
  const Steps steps(problem);
  const int count = max(steps.end - steps.first, 0);
  RingCursor cursor;
  WaitForPreviousKernel();
  for (int tile = FirstTile(); tile < plan.tiles; tile += plan.clusters) {
    TileSums sums;
    if (steps.first == 0) sums.Start(problem, tile);
    for (int step = 0; step < count + steps.has_tail; ++step, cursor.Advance(plan.stages)) {
      const uint32_t stage = StageAddress(plan, cursor);
      const int k_tiles = step < count ? plan.step_k_tiles : 1;
      barriers.full[cursor.stage].Wait(cursor.parity);
      int first = 0;
      if constexpr (std::is_same_v<Input, Float8E4M3>) {
        for (; first + 1 < k_tiles; ++first) sums.Add(TileSums::Multiply(plan, stage, first, 1));
      }
      const TileSums last = TileSums::Multiply(plan, stage, first, k_tiles - first);
      if (Lane() == 0) barriers.empty[cursor.stage].Arrive();
      sums.Add(last);
    }
    if (plan.cluster_size == 1) {
      sums.Store(problem, tile);
    } else {
      sums.StoreAcrossCluster(problem);
    }
  }
}

template <typename Input, int kTokens, int kPanels>
__global__ void __launch_bounds__(kThreads)
    StreamingProductKernel(const __grid_constant__ Problem problem) {
  __shared__ Barriers barriers;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < Plan::kMaxStages; ++stage) {
      barriers.full[stage].Init(1);
      barriers.empty[stage].Init(kConsumerWarps);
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

inline std::size_t SharedBytesOf(const Plan& plan) {
  const int overread_rows =
      std::max(0, Plan::kMaxPanelRows - plan.panel_rows - plan.tokens * plan.step_k_tiles);
  const int ring_bytes =
      kSwizzleAlignment + plan.stages * plan.stage_bytes() + overread_rows * kSwizzleBytes;
  const std::size_t sums_bytes = sizeof(float) * plan.panels * Plan::kMaxPanelRows * plan.tokens;
  return std::max<std::size_t>(ring_bytes, sums_bytes);
}

// Each source file beside this one instantiates it for its own types.
template <typename Input>
bool LaunchStreaming(const Context& context, const Product::Args& args) {
  constexpr int kDepth = kSwizzleColumns<Input>;
  if (args.m > kFewRows || !IsVectorLinear(args) || args.k < kDepth || args.epilogue.alpha != 1 ||
      args.out.column_stride != 1 || std::max(args.n, args.k) > INT32_MAX / 2) {
    return false;
  }
  const auto k_tiles = static_cast<int>(args.k / kDepth), tail = static_cast<int>(args.k % kDepth);
  const Plan plan = PlanStreaming(static_cast<int>(args.m), static_cast<int>(args.n), k_tiles,
                                  args.epilogue.is_gated, FactsOf(context).multiprocessors);
  Problem problem{};
  problem.plan = plan;
  problem.has_tail = tail > 0;
  problem.columns = static_cast<int>(args.OutColumns());
  problem.all_steps = CeilDiv(k_tiles, plan.step_k_tiles);
  problem.args = args;
  if (!Encode<Input>(problem.whole, problem, 0, kDepth, {k_tiles, kDepth, plan.step_k_tiles}) ||
      (tail > 0 && !Encode<Input>(problem.tail, problem, args.k - tail, tail, {1, 0, 1}))) {
    return false;
  }
  Launch(context, KernelFor<Input>(plan),
         {dim3(plan.clusters * plan.cluster_size), kThreads, SharedBytesOf(plan),
          dim3(plan.cluster_size)},
         problem);
  return true;
}

}  // namespace infini::ops::gpu::streaming
