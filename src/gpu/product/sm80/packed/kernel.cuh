#pragma once

// The product with packed weights on `mma.sync`, for any number of tokens. `plan.h` tells how it
// divides the work. Each warp copies its own tiles into the ring, and a share of the input. With
// few panels several blocks share one's sum, through scratch memory: the last of them to finish
// adds the parts, in order.

#include <optional>

#include "gpu/base/scratch.h"
#include "gpu/product/sm80/packed/loader.cuh"
#include "gpu/product/sm80/packed/mma_sums.cuh"
#include "gpu/product/sm80/packed/output.cuh"

namespace infini::ops::gpu::packed {

// Unused if a sum has one part.
struct SharedSums {
  float* parts;        // [work, part, token, row of the panel]
  unsigned* arrivals;  // [work]
};

// Leaves this block's part of the sums in `own`, and tells whether it was the last to do so.
__device__ __forceinline__ bool PublishPart(const Plan& plan, int tokens, const float* buffer,
                                            float* own, unsigned& arrivals) {
  const int half = plan.strips * kTileRows / 2;
  for (int i = threadIdx.x; i < tokens * plan.token_threads.value; i += blockDim.x) {
    const int token = plan.token_threads.Quotient(i), row = 4 * i - token * half;
    QuadPair total;
    total.Add<4>(buffer + token * plan.sum_stride() + row, half, plan.depth_warps,
                 plan.pass_tokens * plan.sum_stride());
    float* const quad = own + token * plan.sum_stride() + row;
    *reinterpret_cast<float4*>(quad) = BitCast<float4>(total.of[0]);
    *reinterpret_cast<float4*>(quad + half) = BitCast<float4>(total.of[1]);
  }
  __syncthreads();
  unsigned before = 0;
  if (threadIdx.x == 0) {
    // It releases the block's stores and acquires those of the others, and the last one wraps to 0.
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&arrivals), "r"(plan.parts - 1)
                 : "memory");
  }
  return __syncthreads_or(before == plan.parts - 1);
}

template <typename T, typename Sums>
__global__ void __launch_bounds__(Sums::kMostWarps* kWarpSize, 1)
    PackedKernel(const __grid_constant__ Problem problem, const SharedSums shared) {
  const Product::Args& args = problem.args;
  const Plan& plan = problem.plan;
  const WarpPlace warp(plan, threadIdx.x / kWarpSize);
  const Part part(plan, blockIdx.y);
  char* const ring = Kept(RingMemory());
  if (args.groups.is_ragged) {
    WaitForPreviousKernel();
    if (blockIdx.x == 0) problem.guard.CheckEnds(args);
  }
  const int index = blockIdx.x;
  const Work work(problem, PlaceOf(problem, index));
  const int tokens = static_cast<int>(work.tokens.rows);
  if (tokens == 0) return;
  const int steps = work.tokens.is_padding ? 0 : CeilDiv(part.tiles, plan.depth_warps);
  Loader loader(problem, work, part, warp);
  if (steps > 0) loader.PrefetchFirstSteps();
  Sums sums(problem, warp);
  WaitForPreviousKernel();

  float deficit = 1;
  VisitDecoder<T>(args.b.format, [&](auto decoder) {
    using Decoder = TypeOf<decltype(decoder)>;
    constexpr int kStages = kLeastStages;
    deficit = Decoder::kDeficit;
    int free = 0;  // In bytes.
#pragma unroll 1
    for (int step = steps > 0 ? 1 - kStages : 0; step < steps; ++step) {
      CpAsyncWait<kStages - 2>();
      __syncthreads();  // This step's stage has landed, and that of the one before is free.
      loader.StartNextStep<Decoder::kCodeBytes>(SharedAddress(ring) + free);
      CpAsyncCommit();
      free = free == (kStages - 1) * plan.stage_bytes ? 0 : free + plan.stage_bytes;
      if (step >= 0 && step * plan.depth_warps + warp.depth < part.tiles) {
        sums.template Add<Decoder>(ring + free);
      }
    }
  });
  AllowNextKernel();

  __shared__ RowTerms<T> terms;
  terms.Load(problem, work, blockDim.x);
  auto* const buffer = reinterpret_cast<float*>(ring);
  __syncthreads();
  StageSums(plan, warp, sums.of, 0, buffer);
  OutputColumns<T> columns(problem, work, threadIdx.x, blockDim.x);
  columns.Take(terms, deficit);
  __syncthreads();

  const int part_stride = plan.pass_tokens * plan.sum_stride();
  const auto store = [&](const float* parts, int count) {
    columns.Store(tokens, [&](int token, int row, int half) {
      QuadPair total;
      total.Add<4>(parts + token * plan.sum_stride() + row, half, count, part_stride);
      return total;
    });
  };
  if (plan.parts == 1) return store(buffer, plan.depth_warps);
  float* const all = shared.parts + index * plan.parts * part_stride;
  if (PublishPart(plan, tokens, buffer, all + blockIdx.y * part_stride, shared.arrivals[index])) {
    store(all, plan.parts);
  }
}

template <typename T, int kTokens = 8>
auto KernelFor(const Plan& plan) {
  if constexpr (kTokens < kMostAmpereTokens) {
    if (plan.tokens > kTokens) return KernelFor<T, 2 * kTokens>(plan);
  }
  return PackedKernel<T, MmaSums<T, kTokens>>;
}

// Each source file beside this one instantiates it for a dtype.
template <typename T>
bool LaunchOnAmpere(const Context& context, const Product::Args& args) {
  if (!SuitsPackedProduct(args)) return false;
  const Plan plan = PlanFor(context, args, Level::kSm80);
  const int works = plan.panels * plan.token_tiles;
  std::optional<Scratch> parts;
  std::optional<ZeroedCounters> arrivals;
  SharedSums shared{};
  if (plan.parts > 1) {
    const int floats = works * plan.parts * plan.pass_tokens * plan.sum_stride();
    shared = {parts.emplace(context, floats * sizeof(float)).data<float>(),
              arrivals.emplace(context, works * sizeof(unsigned)).data<unsigned>()};
  }
  Launch(context, KernelFor<T>(plan),
         {dim3(works, plan.parts), dim3(plan.warps() * kWarpSize),
          static_cast<std::size_t>(plan.shared_bytes)},
         ProblemOf(context, args, plan), shared);
  return true;
}

}  // namespace infini::ops::gpu::packed
