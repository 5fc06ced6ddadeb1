// Gated products of many rows, which cuBLASLt cannot fuse. The kernel is persistent: one block
// stays on each multiprocessor and takes tile after tile. A producer thread fills a ring through
// TMA, and two consumer warpgroups multiply 64 rows each.

#include <algorithm>
#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/product/layout.h"
#include "gpu/product/sm90/tall/consumer.cuh"
#include "gpu/product/sm90/tall/problem.cuh"

namespace infini::ops::gpu::tall {
namespace {

template <typename Shape>
__device__ __forceinline__ void Produce(const Problem& problem, Shared<Shape>& shared) {
  RingCursor cursor;
  for (int number = blockIdx.x; number < problem.plan.tiles; number += gridDim.x) {
    const Tile tile(problem, number, Shape::kOutColumns);
    const int rows = min(kTileRows, static_cast<int>(problem.args.m) - tile.row);
    const int columns = min(Shape::kOutColumns, problem.columns - tile.column);
    const CUtensorMap& a = rows == kTileRows ? problem.a.whole : problem.a.last;
    const CUtensorMap& b = columns == Shape::kOutColumns ? problem.b.whole : problem.b.last;
    const int a_batch = problem.args.a.group_stride == 0 ? 0 : tile.batch;
    const int b_batch = problem.args.b.group_stride == 0 ? 0 : tile.batch;
    for (int term = 0; term < problem.args.k; term += Shape::kDepth) {
      auto& stage = shared.stages[cursor.stage];
      Mbarrier& full = shared.ring.full[cursor.stage];
      shared.ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
      full.ArriveExpectTx((rows + 2 * columns) * kSwizzleBytes);
      TmaLoad(SharedAddress(&stage.a), a, full, term, tile.row, a_batch, CachePolicy::kEvictNormal);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        TmaLoad(SharedAddress(stage.b.rows[0][half * Shape::kOutColumns]), b, full, term,
                tile.column + half * problem.columns, b_batch, CachePolicy::kEvictNormal);
      }
      cursor.Advance(Shared<Shape>::kStages);
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kThreads, 1)
    TallProductKernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char tall_shared[];
  auto& shared = *reinterpret_cast<Shared<Shape>*>(tall_shared);
  if (threadIdx.x == 0) {
    PrefetchTensorMap(problem.a.whole);
    PrefetchTensorMap(problem.b.whole);
    PrefetchTensorMap(problem.out);
    for (Mbarrier& full : shared.ring.full) full.Init(1);
    for (Mbarrier& empty : shared.ring.empty) empty.Init(kConsumerWarps);
    FenceMbarrierInit();
  }
  __syncthreads();
  AllowNextKernel();
  WaitForPreviousKernel();

  const int warp = UniformWarpIndex();
  if (warp < 4) {
    SetMaxNRegDec<40>();
    if (warp == 0 && ElectOne()) Produce(problem, shared);
  } else {
    SetMaxNRegInc<232>();
    Consumer<Shape>(problem, shared, warp - 4).Run();
  }
}

// Describes a batch of matrices whose `lines` lie `line_stride` apart.
template <typename T>
bool Encode(CUtensorMap& map, const MatrixView& view, std::int64_t batch, std::int64_t length,
            const TensorMapAxis& lines, int box_length = kSwizzleColumns<T>) {
  return EncodeTensorMap<T>(map, view.data, length,
                            {lines, {view.group_stride == 0 ? 1 : batch, view.group_stride, 1}},
                            box_length);
}

// `count` of the lines are taken from a box at a time.
template <typename T>
bool Encode(LineMaps& maps, const MatrixView& view, std::int64_t batch, std::int64_t length,
            const TensorMapAxis& lines, std::int64_t count) {
  const auto last = static_cast<int>(count % lines.box);
  return Encode<T>(maps.whole, view, batch, length, lines) &&
         (last == 0 || Encode<T>(maps.last, view, batch, length, {lines.size, lines.stride, last}));
}

template <typename T, int kColumns = kTileColumnStep>
bool LaunchTiles(const Context& context, Problem& problem) {
  if constexpr (kColumns < kMaxTileColumns) {
    if (problem.plan.tile_columns > kColumns) {
      return LaunchTiles<T, kColumns + kTileColumnStep>(context, problem);
    }
  }
  using Shape = TileShape<T, kColumns>;
  const Product::Args& args = problem.args;
  const std::int64_t batch = args.groups.count;
  if (!Encode<T>(problem.a, args.a, batch, args.k, {args.m, args.a.row_stride, kTileRows},
                 args.m) ||
      !Encode<T>(problem.b, args.b, batch, args.k,
                 {args.n, args.b.column_stride, Shape::kOutColumns}, problem.columns) ||
      !Encode<T>(problem.out, args.out, batch, problem.columns,
                 {args.m, args.out.row_stride, kWarpRows}, kStoreColumns)) {
    return false;
  }
  const auto blocks =
      static_cast<unsigned>(std::min(problem.plan.tiles, FactsOf(context).multiprocessors));
  Launch(context, TallProductKernel<Shape>, {blocks, kThreads, sizeof(Shared<Shape>)}, problem);
  return true;
}

// Whether the addend, if there is one, can be read two elements at a time.
bool HasPairedAddend(const Product::Args& args) {
  const MatrixView& addend = args.epilogue.addend;
  return addend.data == nullptr ||
         (addend.column_stride == 1 && (addend.row_stride | addend.group_stride) % 2 == 0 &&
          reinterpret_cast<std::uintptr_t>(addend.data) % 4 == 0);
}

bool TallProduct(const Context& context, const Product::Args& args) {
  if (!args.epilogue.is_gated || args.m <= kFewRows || args.OutColumns() % 8 != 0 ||
      args.a.column_stride != 1 || args.b.row_stride != 1 || args.out.column_stride != 1 ||
      !HasPairedAddend(args) || !FitsPlan(args)) {
    return false;
  }
  Problem problem{};
  problem.args = args;
  problem.plan = PlanTiles(args, FactsOf(context).multiprocessors);
  problem.columns = static_cast<int>(args.OutColumns());
  return DispatchHalfFloat(
      args.dtype, [&](auto zero) { return LaunchTiles<decltype(zero)>(context, problem); });
}

INFINI_OPS_GPU_KERNEL(Product, TallProduct, Level::kSm90,
                      Features(kHalfFloats, kFusedActivation, Product::Feature::kBatch));

}  // namespace
}  // namespace infini::ops::gpu::tall
