#pragma once

// The product with packed weights on Hopper, for any number of tokens. `sm80/packed/plan.h` tells
// how it divides the work. One block per multiprocessor walks its panels: a producer thread fills
// the ring through TMA, and the other warps decode and multiply. With few panels, the blocks of a
// cluster share one's sum.

#include "gpu/product/sm80/packed/mma_sums.cuh"
#include "gpu/product/sm80/packed/output.cuh"
#include "gpu/product/sm90/cluster_sums.cuh"
#include "gpu/product/sm90/packed/producer.cuh"
#include "gpu/product/sm90/packed/wgmma_sums.cuh"

namespace infini::ops::gpu::packed {

// `buffer` is shared memory that no copy is writing, at the same place in each block of a cluster.
template <typename T, typename Sums>
__device__ __forceinline__ void StoreSums(const Problem& problem, int tokens, WarpPlace warp,
                                          const Sums& sums, OutputColumns<T>& columns,
                                          float* buffer) {
  const Plan& plan = problem.plan;
  const int threads = plan.warps() * kWarpSize;
  const int stride = plan.sum_stride(), part_stride = plan.pass_tokens * stride;
  constexpr int kUnroll = Sums::kUsesWgmma ? 1 : 2;
#pragma unroll 1
  for (int first = 0;;) {
    StageSums(plan, warp, sums.of, first, buffer);
    const int end = min(first + plan.pass_tokens, tokens);
    if (plan.parts == 1) {
      BarSync(1, threads);
      columns.Store(end, [&](int token, int row, int half) {
        QuadPair total;
        total.Add<kUnroll>(buffer + (token - first) * stride + row, half, plan.depth_warps,
                           part_stride);
        return total;
      });
    } else {
      HardwareCluster::Sync();
      columns.Store(end, [&](int token, int row, int half) {
        QuadPair total;
        const float* own = buffer + (token - first) * stride + row;
#pragma unroll 1
        for (int rank = 0; rank < plan.parts; ++rank) {
          total.Add<2>(static_cast<const float*>(__cluster_map_shared_rank(own, rank)), half,
                       plan.depth_warps, part_stride);
        }
        return total;
      });
      LeaveCluster();
    }
    // The few tokens of `mma.sync` take one pass.
    if (!Sums::kUsesWgmma || end == tokens) break;
    first = end;
    BarSync(1, threads);
  }
}

template <typename T, typename Sums>
__device__ __forceinline__ void Consume(const Problem& problem, Barriers& barriers) {
  __shared__ RowTerms<T> terms;
  const Product::Args& args = problem.args;
  const Plan& plan = problem.plan;
  const WarpPlace warp(plan, UniformWarpIndex());
  const int works = plan.panels * plan.token_tiles, threads = plan.warps() * kWarpSize;
  char* const ring = Kept(RingMemory());
  RingCursor cursor;
  if (args.groups.is_ragged) {
    WaitForPreviousKernel();
    if (blockIdx.x == 0) problem.guard.CheckEnds(args, threads);
  }
  for (int index = HardwareCluster::Index();; index += plan.clusters) {
    const WorkPlace place =
        args.groups.is_ragged ? barriers.PlaceAt(cursor) : PlaceInOneGroup(problem, index);
    if (place.tokens.rows == 0) break;
    const Work work(problem, place);
    const bool is_last = index + plan.clusters >= works;
    Sums sums(problem, warp);
    OutputColumns<T> columns(problem, work, HardwareCluster::Rank() * threads + threadIdx.x,
                             plan.parts * threads);
    const int tiles = work.tokens.is_padding ? 1 : Part(plan, HardwareCluster::Rank()).tiles;
    WaitForPreviousKernel();
    terms.Load(problem, work, threads);

    // The sums will pass through the last stage, so it is not released yet.
    float deficit = 1;
    VisitDecoder<T>(args.b.format, [&](auto decoder) {
      using Decoder = TypeOf<decltype(decoder)>;
      deficit = Decoder::kDeficit;
#pragma unroll 1
      for (int left = tiles; left > 0; left -= plan.depth_warps, cursor.Advance(plan.stages)) {
        barriers.full[cursor.stage].Wait(cursor.parity);
        if (warp.depth < left) {
          sums.template Add<Decoder>(ring + cursor.stage * plan.stage_bytes);
        }
        if (left > plan.depth_warps) barriers.empty[cursor.stage].Arrive();
      }
    });

    const int last_stage = (cursor.stage == 0 ? plan.stages : cursor.stage) - 1;
    char* const buffer = plan.clusters < works ? ring + last_stage * plan.stage_bytes : ring;
    BarSync(1, threads);  // Every warp is done with the ring.
    columns.Take(terms, deficit);
    StoreSums(problem, static_cast<int>(work.tokens.rows), warp, sums, columns,
              reinterpret_cast<float*>(buffer));
    if (is_last) break;
    FenceProxyAsync();
    barriers.empty[last_stage].Arrive();
  }
}

template <typename T, typename Sums>
__global__ void __launch_bounds__(Sums::kMostThreads, 1)
    HopperPackedKernel(const __grid_constant__ Problem problem,
                       const __grid_constant__ CUtensorMap input) {
  __shared__ Barriers barriers;
  const Plan& plan = problem.plan;
  const int warp = UniformWarpIndex();
  // The first loads are a good part of a short product, so the producer waits for nobody.
  constexpr int kBarriersReady = 2;
  const int threads = (plan.warps() + 1) * kWarpSize;
  if (warp >= plan.warps()) {
    if constexpr (Sums::kUsesWgmma) SetMaxNRegDec<Sums::kProducerRegisters>();
    if (warp > plan.warps()) return;
    if (ElectOne()) {
      PrefetchTensorMap(input);
#pragma unroll
      for (int stage = 0; stage < kMaxStages; ++stage) {
        barriers.full[stage].Init(1);
        // Each thread arrives itself, which is the only order that racecheck sees.
        barriers.empty[stage].Init(plan.warps() * kWarpSize);
      }
      FenceMbarrierInit();
    }
    __syncwarp();
    BarArrive(kBarriersReady, threads);
    Produce(problem, input, *Kept(&barriers));
  } else {
    const Groups& groups = problem.args.groups;
    if (warp == 0 && (!groups.is_ragged || groups.has_early_ends))
      PrefetchFirstSteps(problem, input);
    __syncwarp();
    if constexpr (Sums::kUsesWgmma) SetMaxNRegInc<Sums::kRegisters>();
    BarSync(kBarriersReady, threads);
    Consume<T, Sums>(problem, *Kept(&barriers));
  }
}

template <typename T, int kTokens = 8>
auto HopperKernelFor(const Plan& plan) {
  if constexpr (kTokens < kMostWgmmaTokens) {
    if (plan.tokens > kTokens) return HopperKernelFor<T, 2 * kTokens>(plan);
  }
  if constexpr (kTokens <= kMostMmaTokens) {
    return HopperPackedKernel<T, MmaSums<T, kTokens>>;
  } else {
    return HopperPackedKernel<T, WgmmaSums<T, kTokens>>;
  }
}

// Each source file beside this one instantiates it for a dtype.
template <typename T>
bool LaunchOnHopper(const Context& context, const Product::Args& args) {
  constexpr int kColumns = kSwizzleColumns<Half>;
  if (!SuitsPackedProduct(args) || args.k % kColumns != 0) return false;
  const Plan plan = PlanFor(context, args, Level::kSm90);
  CUtensorMap input;
  if (!EncodeTensorMap<Half>(
          input, args.a.data, kColumns,
          {{args.m, args.a.row_stride, plan.input_tokens},
           {args.k / kColumns, kColumns, kInputRowsPerTile * plan.depth_warps}})) {
    return false;
  }
  Launch(context, HopperKernelFor<T>(plan),
         {dim3(plan.clusters * plan.parts),
          dim3((plan.warps() + (plan.uses_wgmma ? 4 : 1)) * kWarpSize),
          static_cast<std::size_t>(plan.shared_bytes), dim3(plan.parts)},
         ProblemOf(context, args, plan), input);
  return true;
}

}  // namespace infini::ops::gpu::packed
