#pragma once

// The tall product for ragged groups, whose sizes only the device knows. So it is there that each
// group is cut into tiles, which are only as high as they need to be. One block stays on each
// multiprocessor: a warp finds its tiles, another copies through TMA, two gather the rows of `a` if
// they are scattered, and two warpgroups multiply them by 128 lines of `b` each.

#include <cstdint>

#include "gpu/base/scratch.h"
#include "gpu/product/sm80/group_walk.cuh"
#include "gpu/product/sm90/tall/kernel.cuh"
#include "gpu/product/sm90/tall/ragged/producers.cuh"
#include "gpu/product/sm90/tall/ragged/scheduler.cuh"

namespace infini::ops::gpu::tall::ragged {

// What it supports, beside its dtype.
inline constexpr Features kRaggedFeatures(Product::Feature::kRaggedGroups, Activation::kSilu,
                                          Activation::kSiluClamp,
                                          Product::Feature::kInterleavedGate,
                                          Product::Feature::kGatheredRows,
                                          Product::Feature::kFloat32Addend);

template <typename Shape>
__device__ __forceinline__ void Initialize(const Problem& problem, Shared<Shape>& shared) {
  if (threadIdx.x == 0) {
    const int gatherers = problem.gathers ? kGatherThreads : 0;
    for (Mbarrier& full : shared.ring.full) full.Init(1 + gatherers + (Shape::kIsFp8 ? 32 : 0));
    for (Mbarrier& empty : shared.ring.empty) empty.Init(kConsumerWarps);
    for (Mbarrier& full : shared.queued.full) full.Init(32);
    for (Mbarrier& empty : shared.queued.empty) empty.Init(32 + gatherers + kConsumerThreads);
    for (Mbarrier& empty : shared.scales_empty) empty.Init(kConsumerThreads);
    shared.tile_ending.Init(32);
    FenceMbarrierInit();
  } else if (threadIdx.x == 32) {
    for (const CUtensorMap& map : problem.b) PrefetchTensorMap(map);
    if (!problem.gathers) {
      PrefetchTensorMap(problem.a_few);
      PrefetchTensorMap(problem.a_box);
    }
  }
  if constexpr (Shape::kIsFp8) {
    if (problem.has_column_scales && threadIdx.x < kBoxes) {
      for (auto& scales : shared.scales) scales.b[threadIdx.x] = 1;
    }
  }
  __syncthreads();
}

template <typename Shape, template <typename> class TileConsumer>
__global__ void __launch_bounds__(kThreads, 1)
    RaggedProductKernel(const __grid_constant__ Problem problem) {
  auto& shared = BlockShared<Shared<Shape>>();
  Initialize(problem, shared);
  AllowNextKernel();
  WaitForPreviousKernel();
  const int warp = UniformWarpIndex();
  if (warp < 4) {
    SetMaxNRegDec<Shape::kIsFp8 ? 40 : 56>();
    if (warp == 0) {
      if (blockIdx.x == gridDim.x - 1) problem.guard.CheckEnds(problem.args, 32);
      __syncwarp();
      ProduceFactors(problem, shared);
    } else if (warp == 1) {
      Scheduler<Shape>(problem, shared).Run();
    } else if (problem.gathers) {
      GatherRows(problem, shared);
    }
  } else {
    SetMaxNRegInc<Shape::kIsFp8 ? 232 : 224>();
    TileConsumer<Shape>(problem, shared, warp - 4).Run();
  }
}

// Whether the lines of each box share their scale along the sum, if it changes there.
inline bool HasBoxScales(const Product::Args& args) {
  const FactorScales& scales = args.b.scales;
  if (scales.line_stride == 0 || !scales.has_line_blocks) return !HasFineScales(args);
  return !args.epilogue.is_gated || args.GateStep() > 1 || args.UpOffset() % kBoxLines == 0;
}

inline bool Suits(const Product::Args& args) {
  constexpr std::int64_t kLimit = 1 << 29;
  // Each tile across gathers the rows again. With 6 that costs up to 7% on an H100, with 112 up to
  // 16%, and a copy costs about as much as 400 more lines.
  constexpr int kMostGatheredLines = 16 * kTileLines;
  const bool fits = std::max({args.n, args.k, args.a.row_stride}) < kLimit &&
                    FitsGroupWalk(args, kBoxLines, CeilDiv<std::int64_t>(args.n, kTileLines));
  const bool can_gather = args.a.row_stride >= 0 && args.n <= kMostGatheredLines;
  return args.groups.is_ragged && IsVectorLinear(args) && fits && HasBoxScales(args) &&
         (args.groups.sources == nullptr || can_gather) && HasAtMostBias(args.epilogue) &&
         HasWholeVectors(args.out, args.OutColumns(), 2);
}

template <typename T>
bool EncodeMaps(Problem& problem) {
  const Product::Args& args = problem.args;
  for (int box = 0; box < 2; ++box) {
    MatrixView lines = args.b;
    lines.data = args.b.At<T>(0, 0, box * problem.up_offset);
    if (!Encode<T>(problem.b[box], lines, args.groups.count, args.k,
                   {problem.columns, problem.line_step * lines.column_stride, kBoxLines})) {
      return false;
    }
  }
  const auto encode_rows = [&](CUtensorMap& map, int rows) {
    return Encode<T>(map, args.a, 1, args.k, {args.m, args.a.row_stride, rows});
  };
  return problem.gathers ||
         (encode_rows(problem.a_few, kWarpRows) && encode_rows(problem.a_box, kBoxLines));
}

// Each source file beside this one instantiates it for its own types.
template <typename T, template <typename> class TileConsumer>
bool LaunchRagged(const Context& context, const Product::Args& args) {
  using Shape = TileShape<T>;
  if (!Suits(args)) return false;
  const bool is_gated = args.epilogue.is_gated;
  Problem problem{{}, {}, {}, args, GroupGuard(context)};
  problem.columns = static_cast<int>(args.OutColumns());
  problem.tile_columns = is_gated ? kTileLines / 2 : kTileLines;
  problem.tiles_across = CeilDiv(problem.columns, problem.tile_columns);
  problem.k_tiles = CeilDiv(static_cast<int>(args.k), Shape::kDepth);
  problem.line_step = is_gated ? static_cast<int>(args.GateStep()) : 1;
  problem.up_offset = is_gated ? static_cast<int>(args.UpOffset()) : 0;
  problem.has_column_scales = args.b.scales.line_stride != 0 && !args.b.scales.has_line_blocks;
  problem.has_column_terms = problem.has_column_scales || args.epilogue.addend.data != nullptr;
  problem.gathers = args.groups.sources != nullptr;
  if (!EncodeMaps<T>(problem)) return false;
  const std::int64_t tiles_down =
      std::min(args.m, args.groups.CountTiles(args.m, Shape::kMostRows));
  const auto blocks =
      std::min<std::int64_t>(tiles_down * problem.tiles_across, FactsOf(context).multiprocessors);
  // Where a group has one tile, all take equally long and share no weights.
  const bool claims = args.m > args.groups.count * Shape::kMostRows / 2;
  const ZeroedCounters counter(context, claims ? sizeof(int) : 0);
  problem.claimed_tiles = counter.data<int>();
  static_assert(sizeof(Shared<Shape>) <= 227 << 10);
  Launch(context, RaggedProductKernel<Shape, TileConsumer>,
         {dim3(blocks), kThreads, sizeof(Shared<Shape>)}, problem);
  return true;
}

}  // namespace infini::ops::gpu::tall::ragged
