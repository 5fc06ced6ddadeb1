// The split-K product with `mma.sync`: the ragged groups, packed weights and dense `linear`s of up
// to 64 rows that no faster kernel takes, at any size, alignment and float dtype.
//
// A block owns 128 rows of weights, a tile of up to 64 tokens and a part of the sum, which is split
// until the device is full; `FinishSums` then adds the parts. Both factors pass through a ring in
// shared memory, and packed weights are decoded on their way into it.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/product/finish_sums.cuh"
#include "gpu/product/group_guard.cuh"
#include "gpu/product/layout.h"
#include "gpu/product/sm80/group_walk.cuh"
#include "gpu/product/sm80/split/warp_sums.cuh"

namespace infini::ops::gpu::split_k {
namespace {

struct Problem {
  Product::Args args;
  GroupGuard guard;
  SumParts parts;  // Unused if there is only one.
  std::int64_t part_depth;
  bool is_aligned;
};

// The rows of weights and the terms that this block multiplies.
struct BlockPart {
  __device__ explicit BlockPart(const Problem& problem)
      : first_row(std::int64_t{blockIdx.x} * kTileRows),
        first_term(blockIdx.y * problem.part_depth),
        depth(min(problem.part_depth, problem.args.k - first_term)) {}

  template <typename T>
  __device__ Source<T> Weights(const Product::Args& args, std::int64_t group) const {
    return {args.b.At<const T>(group, first_term, first_row), args.b.column_stride,
            args.n - first_row, depth};
  }

  std::int64_t first_row;
  std::int64_t first_term;
  std::int64_t depth;
};

template <typename T>
__device__ __forceinline__ void PrefetchFirstStages(const Source<T>& weights) {
  const int row = static_cast<int>(threadIdx.x / 2);
  for (int term = threadIdx.x % 2 * kStepDepth<T>; term < kStages * kStepDepth<T>;
       term += 2 * kStepDepth<T>) {
    if (row < weights.rows && term < weights.depth) {
      Prefetch(weights.data + row * weights.row_stride + term);
    }
  }
}

__device__ __forceinline__ RowTile TileOfBlock(const Product::Args& args, int tile_rows) {
  if (!args.groups.is_ragged) return args.groups.Tile(blockIdx.z, args.m, tile_rows);
  const GroupItem item = GroupWalk(args).Find(static_cast<int>(blockIdx.z),
                                              [&](int rows) { return CeilDiv(rows, tile_rows); });
  const int skipped = item.index * tile_rows;
  return {item.group, item.first_row + skipped, min(max(item.rows - skipped, 0), tile_rows),
          item.group == args.groups.count};
}

// `kIsPlain` leaves out groups and formats, whose branches cost dense weights up to 10% on an H200.
template <typename T, int kTokens, bool kIsPlain>
__global__ void __launch_bounds__(kThreads, 2)
    SplitProductKernel(const __grid_constant__ Problem problem) {
  const Product::Args& args = problem.args;
  auto* const ring = DynamicSharedMemory<Stage<kTokens>>();
  const BlockPart part(problem);
  if (kIsPlain) PrefetchFirstStages(part.Weights<T>(args, 0));
  WaitForPreviousKernel();
  if (!kIsPlain && (blockIdx.x | blockIdx.z) == 0) problem.guard.CheckEnds(args);
  const RowTile tile = kIsPlain ? RowTile{0, 0, args.m} : TileOfBlock(args, kTokens);
  if (tile.rows == 0) return;

  Source<T> weights = part.Weights<T>(args, tile.group);
  Source<T> input{args.a.At<const T>(0, tile.first_row, part.first_term), args.a.row_stride,
                  tile.rows, part.depth};
  if (!kIsPlain && !problem.guard.HasWeights(args, tile)) weights.depth = 0;
  WarpSums<T, kTokens> sums;
  const auto steps = static_cast<int>(CeilDiv<std::int64_t>(weights.depth, kStepDepth<T>));
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    CpAsyncWait<kStages - 2>();
    __syncthreads();  // This step's stage has landed, and that of the one before is free.
    Stage<kTokens>& free = ring[(step + kStages - 1) % kStages];
    if (weights.depth <= 0) {
      AllowNextKernel();
    } else if (!kIsPlain && args.b.format) {
      Copy(free.input, input, problem.is_aligned);
      DecodePacked<T>(free.weights, args.b.format, args.b.At<const char>(tile.group, 0, 0),
                      part.first_row, part.first_term + part.depth - weights.depth);
    } else if (problem.is_aligned) {
      StartCopy(free.weights, weights);
      StartCopy(free.input, input);
    } else {
      CopyUnaligned(free.weights, weights);
      CopyUnaligned(free.input, input);
    }
    CpAsyncCommit();
    weights.Advance();
    input.Advance();
    if (step >= 0) sums.Add(ring[step % kStages]);
  }

  sums.ForEach([&](int token, int row, float sum) {
    if (token >= tile.rows || row >= weights.rows) return;
    const std::int64_t column = part.first_row + row;
    if (problem.parts.count == 1) return StoreSum<T>(args, tile, token, column, sum);
    problem.parts.first.At<float>(0, tile.first_row + token,
                                  column)[blockIdx.y * problem.parts.stride] = sum;
  });
}

bool IsPlain(const Product::Args& args) { return !args.groups.is_ragged && !args.b.format; }

template <typename T, int kTokens = 16>
bool LaunchParts(const Context& context, const Product::Args& args) {
  if constexpr (kTokens < kFewRows) {
    const std::int64_t mean_rows = args.m / std::max<std::int64_t>(args.groups.count, 1);
    if (mean_rows > kTokens) return LaunchParts<T, 2 * kTokens>(context, args);
  }
  constexpr std::int64_t kMaxGridZ = 65535;
  // From a sweep on an H100. Shorter parts take longer to add than they save.
  constexpr std::int64_t kLeastSteps = std::is_same_v<T, float> ? 2 : 4, kBlocksPerSm = 2;
  const auto weight_tiles = CeilDiv<std::int64_t>(args.n, kTileRows);
  const std::int64_t token_tiles = std::min(args.groups.CountTiles(args.m, kTokens), args.m);
  if (token_tiles > kMaxGridZ || !FitsGroupWalk(args, kTokens, 1)) return false;
  const auto steps = CeilDiv<std::int64_t>(args.k, kStepDepth<T>);
  const std::int64_t room = kBlocksPerSm * FactsOf(context).multiprocessors;
  const std::int64_t most_parts =
      args.groups.is_ragged ? 1 : std::max<std::int64_t>(room / (weight_tiles * token_tiles), 1);
  const std::int64_t part_steps = std::max(CeilDiv(steps, most_parts), kLeastSteps);
  const auto count = static_cast<int>(CeilDiv(steps, part_steps));

  const std::int64_t row_stride = RoundUp<std::int64_t>(args.n, 8), stride = args.m * row_stride;
  const Scratch scratch(context, count == 1 ? 0 : count * stride * sizeof(float));
  const SumParts parts{{scratch.data(), 0, row_stride, 1}, count, stride};
  const dim3 grid(static_cast<unsigned>(weight_tiles), count, static_cast<unsigned>(token_tiles));
  // With room for a third block, some multiprocessors would get three and others one, which takes
  // a third longer on an H200. This much leaves none.
  constexpr std::size_t kSharedBytes =
      std::max(kStages * sizeof(Stage<kTokens>), std::size_t{76} << 10);
  Launch(
      context,
      IsPlain(args) ? SplitProductKernel<T, kTokens, true> : SplitProductKernel<T, kTokens, false>,
      {grid, kThreads, kSharedBytes},
      {args, GroupGuard(context), parts, part_steps * kStepDepth<T>, IsVectorLinear(args)});
  if (count > 1) FinishSums<T, float, 1>(context, args, parts);
  return true;
}

bool SplitProduct(const Context& context, const Product::Args& args) {
  if (!IsLinear(args) || std::max(args.n, args.k) > INT32_MAX ||
      (IsPlain(args) && (SuitsDotProduct(args) || args.m > kFewRows))) {
    return false;
  }
  return DispatchFloat(args.dtype,
                       [&](auto zero) { return LaunchParts<decltype(zero)>(context, args); });
}

INFINI_OPS_GPU_KERNEL(Product, SplitProduct, Level::kSm80,
                      Features(kFloats, kVisitedLayouts, Product::Feature::kRaggedGroups,
                               Product::Feature::kFloat32Output, Product::Feature::kFloat32Addend),
                      /*priority=*/2);

}  // namespace
}  // namespace infini::ops::gpu::split_k
