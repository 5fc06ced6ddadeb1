// Products of many rows, where cuBLASLt will not do: with the gate in the epilogue, or with long
// fp16 sums. One block stays on each multiprocessor and takes tile after tile. One thread feeds a
// ring through TMA, and two warpgroups multiply 64 rows each.

#include <algorithm>
#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/product/layout.h"
#include "gpu/product/sm90/tall/consumer.cuh"
#include "gpu/product/sm90/tall/problem.cuh"
#include "primitives/product/gated_product.h"

namespace infini::ops::gpu::tall {
namespace {

template <typename Shape>
__device__ __forceinline__ void Produce(const Problem& problem, Shared<Shape>& shared) {
  constexpr int kBoxes = Shape::kColumns / Shape::kBoxColumns;
  RingPosition<Shared<Shape>::kStages> position;
  for (int number = blockIdx.x; number < problem.plan.tiles; number += gridDim.x) {
    const Tile tile(problem, number, Shape::kOutColumns);
    const int rows = min(kTileRows, static_cast<int>(problem.args.m) - tile.row);
    const int columns = Shape::kKind == Kind::kRowMajor
                            ? Shape::kBoxColumns
                            : min(Shape::kBoxColumns, problem.columns - tile.column);
    const CUtensorMap& a = rows == kTileRows ? problem.a.whole : problem.a.last;
    const CUtensorMap& b = columns == Shape::kBoxColumns ? problem.b.whole : problem.b.last;
    const int a_batch = problem.args.a.batch_stride == 0 ? 0 : tile.batch;
    const int b_batch = problem.args.b.batch_stride == 0 ? 0 : tile.batch;
    for (int term = 0; term < problem.args.k; term += kSlabColumns, position.Advance()) {
      auto& stage = shared.stages[position.slot];
      Mbarrier& full = shared.ring.full[position.slot];
      shared.ring.empty[position.slot].Wait(position.parity ^ 1);
      full.ArriveExpectTx((rows + kBoxes * columns) * kSlabRowBytes);
      TmaLoad(SharedAddress(&stage.a), a, full, term, tile.row, a_batch, CachePolicy::kEvictNormal);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const uint32_t to = SharedAddress(stage.b.rows[0][box * Shape::kBoxColumns]);
        if constexpr (Shape::kKind == Kind::kRowMajor) {
          TmaLoad(to, b, full, tile.column + box * Shape::kBoxColumns, term, b_batch,
                  CachePolicy::kEvictNormal);
        } else {
          TmaLoad(to, b, full, term, tile.column + box * problem.columns, b_batch,
                  CachePolicy::kEvictNormal);
        }
      }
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
bool Encode(CUtensorMap& map, const MatrixView& view, std::int64_t batch, std::int64_t length,
            const TensorMapAxis& lines, int box_length = kSlabColumns) {
  return EncodeTensorMap(map, view.data, length,
                         {lines, {view.batch_stride == 0 ? 1 : batch, view.batch_stride, 1}},
                         box_length);
}

// `count` of the lines are taken from a box at a time.
bool Encode(LineMaps& maps, const MatrixView& view, std::int64_t batch, std::int64_t length,
            const TensorMapAxis& lines, std::int64_t count) {
  const auto last = static_cast<int>(count % lines.box);
  return Encode(maps.whole, view, batch, length, lines) &&
         (last == 0 || Encode(maps.last, view, batch, length, {lines.size, lines.stride, last}));
}

template <typename T, Kind kKind, int kColumns = ColumnStepOf(kKind)>
bool LaunchTiles(const Context& context, Problem& problem) {
  if constexpr (kColumns < kMaxTileColumns) {
    if (problem.plan.tile_columns > kColumns) {
      return LaunchTiles<T, kKind, kColumns + ColumnStepOf(kKind)>(context, problem);
    }
  }
  using Shape = TileShape<T, kKind, kColumns>;
  const MatrixProduct::Args& args = problem.args;
  const bool has_b =
      kKind == Kind::kRowMajor
          ? Encode(problem.b.whole, args.b, args.batch, args.n,
                   {args.k, args.b.row_stride, kSlabColumns})
          : Encode(problem.b, args.b, args.batch, args.k,
                   {args.n, args.b.column_stride, Shape::kBoxColumns}, problem.columns);
  if (!has_b ||
      !Encode(problem.a, args.a, args.batch, args.k, {args.m, args.a.row_stride, kTileRows},
              args.m) ||
      !Encode(problem.out, args.out, args.batch, problem.columns,
              {args.m, args.out.row_stride, kWarpRows}, kStoreColumns)) {
    return false;
  }
  const auto blocks =
      static_cast<unsigned>(std::min(problem.plan.tiles, FactsOf(context).multiprocessors));
  Launch(context, TallProductKernel<Shape>, {blocks, kThreads, sizeof(Shared<Shape>)}, problem);
  return true;
}

// Whether the addend, if there is one, can be read two elements at a time.
bool HasPairedAddend(const MatrixProduct::Args& args) {
  const MatrixView& addend = args.addend;
  return addend.data == nullptr ||
         (addend.column_stride == 1 && (addend.row_stride | addend.batch_stride) % 2 == 0 &&
          reinterpret_cast<std::uintptr_t>(addend.data) % 4 == 0);
}

template <typename T, Kind kKind>
bool LaunchTall(const Context& context, const MatrixProduct::Args& args) {
  const std::int64_t columns = kKind == Kind::kGated ? args.n / 2 : args.n;
  const std::int64_t b_step = kKind == Kind::kRowMajor ? args.b.column_stride : args.b.row_stride;
  if (b_step != 1 || args.a.column_stride != 1 || args.out.column_stride != 1 || columns % 8 != 0 ||
      !HasPairedAddend(args) || !FitsPlan(args)) {
    return false;
  }
  Problem problem{{},
                  {},
                  {},
                  args,
                  PlanTiles(args, kKind, FactsOf(context).multiprocessors),
                  static_cast<int>(columns)};
  return LaunchTiles<T, kKind>(context, problem);
}

bool TallProduct(const Context& context, const MatrixProduct::Args& args) {
  return HasLongHalfSums(args) && !HasFewRows(args) &&
         (LaunchTall<Half, Kind::kLinear>(context, args) ||
          LaunchTall<Half, Kind::kRowMajor>(context, args));
}

bool TallGatedProduct(const Context& context, const GatedProduct::Args& gated) {
  const MatrixProduct::Args& args = gated.product;
  if (args.dtype == DataType::kFloat32 || args.m <= kFewRows) return false;
  return args.dtype == DataType::kFloat16 ? LaunchTall<Half, Kind::kGated>(context, args)
                                          : LaunchTall<BFloat16, Kind::kGated>(context, args);
}

INFINI_OPS_GPU_KERNEL(MatrixProduct, TallProduct, Level::kSm90, Features());
INFINI_OPS_GPU_KERNEL(GatedProduct, TallGatedProduct, Level::kSm90, Features());

}  // namespace
}  // namespace infini::ops::gpu::tall
