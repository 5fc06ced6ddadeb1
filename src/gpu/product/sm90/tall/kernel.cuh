#pragma once

// The products of many rows that cuBLASLt does slowly or in two kernels: gated ones, and those of
// 8-bit factors with scales. The kernel is persistent: one block stays on each multiprocessor and
// takes tile after tile. A producer thread fills a ring through TMA, and two consumer warpgroups
// multiply 64 rows each. Two blocks may share their weights by multicast; with few tiles, they
// split a sum instead.

#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/product/layout.h"
#include "gpu/product/sm90/tall/problem.cuh"
#include "gpu/product/sm90/tall/producers.cuh"

namespace infini::ops::gpu::tall {

template <typename Layout>
__device__ __forceinline__ Layout& BlockShared() {
  extern __shared__ __align__(1024) char tall_shared[];
  // Knowing where the address comes from, ptxas would read a slow special register in every k-tile.
  const uint32_t address = Uniform(static_cast<int>(SharedAddress(tall_shared)));
  return *static_cast<Layout*>(__cvta_shared_to_generic(address));
}

template <typename Shape>
__device__ __forceinline__ void Initialize(const Problem& problem, Shared<Shape>& shared) {
  const bool multicasts = problem.plan.cluster.multicasts();
  if (threadIdx.x == 0) {
    for (Mbarrier& full : shared.ring.full) full.Init(Shape::kIsFp8 ? 1 + 32 : 1);
    for (Mbarrier& empty : shared.ring.empty) empty.Init((multicasts ? 2 : 1) * kConsumerWarps);
    for (Mbarrier& empty : shared.scales_empty) empty.Init(kConsumerThreads);
    shared.columns_full.Init(32);
    shared.columns_empty.Init(kConsumerThreads);
    FenceMbarrierInit();
  } else if (threadIdx.x == 32) {
    for (const LineMaps* maps : {&problem.b, &problem.a}) {
      PrefetchTensorMap(maps->whole);
      if (maps->few_lines > 0) PrefetchTensorMap(maps->few);
    }
    if (problem.has_out_map) PrefetchTensorMap(problem.out);
  }
  if (Shape::kIsFp8 && problem.has_column_scales && threadIdx.x < ScaleCursor<Shape>::kStages) {
    for (float& scale : shared.scales[threadIdx.x].b) scale = 1;
  }
  __syncthreads();
  if (multicasts) ClusterSyncRelaxed();
}

template <typename Shape, template <typename> class TileConsumer>
__global__ void __launch_bounds__(kThreads, 1)
    TallProductKernel(const __grid_constant__ Problem problem) {
  auto& shared = BlockShared<Shared<Shape>>();
  Initialize(problem, shared);
  AllowNextKernel();
  if (Shape::kIsFp8 && problem.args.groups.is_ragged) {
    WaitForPreviousKernel();
    if (blockIdx.x == 0) problem.guard.CheckEnds(problem.args);
  }

  const int warp = UniformWarpIndex();
  if (warp < 4) {
    SetMaxNRegDec<40>();
    if (warp == 0) {
      if (ElectOne()) ProduceFactors(problem, shared);
    } else if (warp == 1) {
      if constexpr (Shape::kIsFp8) ProduceScales(problem, shared);
    } else if (warp == 2 && problem.has_column_terms) {
      if constexpr (!Shape::kIsGated) ProduceColumnTerms(problem, shared);
    }
  } else {
    SetMaxNRegInc<232>();
    TileConsumer<Shape>(problem, shared, warp - 4).Run();
  }
}

// Describes a matrix for each group, whose `lines` lie `line_stride` apart.
template <typename T>
bool Encode(CUtensorMap& map, const MatrixView& view, std::int64_t groups, std::int64_t length,
            const TensorMapAxis& lines, int box_length = kSwizzleColumns<T>) {
  return EncodeTensorMap<T>(map, view.data, length,
                            {lines, {view.group_stride == 0 ? 1 : groups, view.group_stride, 1}},
                            box_length);
}

template <typename T>
bool Encode(LineMaps& maps, const MatrixView& view, std::int64_t groups, std::int64_t length,
            const TensorMapAxis& lines, std::int64_t few_lines) {
  maps.few_lines = static_cast<int>(few_lines);
  return Encode<T>(maps.whole, view, groups, length, lines) &&
         (few_lines == 0 ||
          Encode<T>(maps.few, view, groups, length, {lines.size, lines.stride, maps.few_lines}));
}

template <typename Shape, template <typename> class TileConsumer>
bool LaunchShaped(const Context& context, Problem& problem) {
  using T = typename Shape::T;
  constexpr int kFewRaggedRows = 32;
  const Product::Args& args = problem.args;
  const std::int64_t groups = args.groups.count;
  problem.has_out_map = problem.columns % 8 == 0 && args.out.column_stride == 1 &&
                        Encode<uint16_t>(problem.out, args.out, groups, problem.columns,
                                         {args.m, args.out.row_stride, kWarpRows}, kStoreColumns);
  if ((Shape::kIsGated && !problem.has_out_map) ||
      !Encode<T>(problem.a, args.a, groups, args.k, {args.m, args.a.row_stride, kTileRows},
                 args.groups.is_ragged ? kFewRaggedRows : args.m % kTileRows) ||
      !Encode<T>(problem.b, args.b, groups, args.k,
                 {args.n, args.b.column_stride, Shape::kOutColumns},
                 problem.columns % Shape::kOutColumns)) {
    return false;
  }
  const int cluster = problem.plan.cluster.size();
  static_assert(sizeof(Shared<Shape>) <= 227 << 10);
  Launch(context, TallProductKernel<Shape, TileConsumer>,
         {dim3(problem.plan.clusters * cluster), kThreads, sizeof(Shared<Shape>), dim3(cluster)},
         problem);
  return true;
}

template <typename T, template <typename> class TileConsumer,
          int kColumns = TileColumnStep(sizeof(T) == 2)>
bool LaunchWidth(const Context& context, Problem& problem) {
  if constexpr (kColumns < kMaxTileColumns) {
    if (problem.plan.tile_columns > kColumns) {
      constexpr int kWider = kColumns + TileColumnStep(sizeof(T) == 2);
      return LaunchWidth<T, TileConsumer, kWider>(context, problem);
    }
  }
  return LaunchShaped<TileShape<T, kColumns>, TileConsumer>(context, problem);
}

// Each source file beside this one instantiates it for its own types.
template <typename T, template <typename> class TileConsumer>
bool LaunchTall(const Context& context, const Product::Args& args) {
  if (args.k == 0 || args.a.column_stride != 1 || args.b.row_stride != 1 || !FitsPlan(args)) {
    return false;
  }
  const FactorScales& scales = args.b.scales;
  Problem problem{{}, {}, {}, args, GroupGuard(context)};
  problem.columns = static_cast<int>(args.OutColumns());
  problem.k_tiles = CeilDiv(static_cast<int>(args.k), kSwizzleColumns<T>);
  problem.plan = Planner(args, problem.k_tiles, FactsOf(context).multiprocessors).Best();
  problem.has_column_scales =
      std::is_same_v<T, std::int8_t> ||
      (scales.line_stride != 0 && !scales.has_line_blocks && scales.depth_stride == 0);
  problem.has_column_terms = problem.has_column_scales || args.epilogue.addend.data != nullptr;
  if constexpr (std::is_same_v<T, Float8E4M3>) {
    using FineShape = TileShape<T, kFineTileColumns, /*kHasFineScales=*/true>;
    if (HasFineScales(args)) return LaunchShaped<FineShape, TileConsumer>(context, problem);
  }
  return LaunchWidth<T, TileConsumer>(context, problem);
}

}  // namespace infini::ops::gpu::tall
