// The general product: any strides, format and groups, behind every faster kernel. A block owns a
// square tile of `out` at a time and stages slices of both factors in shared memory; a thread owns
// a 4 x 4 lattice of the tile.

#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/group_guard.cuh"

namespace infini::ops::gpu {
namespace {

constexpr int kSide = 16;  // Threads along each side of the tile.
constexpr int kOwned = 4;
constexpr int kTile = kSide * kOwned;
constexpr int kThreads = kSide * kSide;
constexpr int kDepth = 16;
constexpr int kStagedByThread = kTile * kDepth / kThreads;

// In place of the factors' type: they are read through `FactorLines::Decode`.
struct Encoded {};

template <typename Sum>
using Slice = Sum[kDepth][kTile + 1];  // Padded, so that stores along the depth spread over banks.

// The rows of `a` or the columns of `b` that one tile needs.
struct TileLines {
  FactorLines lines;
  std::int64_t group;
  std::int64_t first;
  std::int64_t count;
};

// Neighbouring threads read along whichever dimension is denser in memory.
template <typename Input, typename Sum>
__device__ __forceinline__ void StageElements(Slice<Sum>& slice, const TileLines& tile,
                                              std::int64_t first_depth) {
  const FactorLines& lines = tile.lines;
  const Input* data = static_cast<const Input*>(lines.factor.data) +
                      lines.Offset(tile.group, tile.first, first_depth);
  const auto magnitude = [](std::int64_t stride) { return stride < 0 ? -stride : stride; };
  const bool is_dense_in_depth = magnitude(lines.depth_stride) < magnitude(lines.line_stride);
#pragma unroll
  for (int pass = 0; pass < kStagedByThread; ++pass) {
    const unsigned i = pass * kThreads + threadIdx.x;
    const unsigned line = is_dense_in_depth ? i / kDepth : i % kTile;
    const unsigned depth = is_dense_in_depth ? i % kDepth : i / kTile;
    Input value{};
    if (line < tile.count && first_depth + depth < lines.depth) {
      value = data[lines.Offset(0, line, depth)];
    }
    if constexpr (std::is_integral_v<Input>) {
      slice[depth][line] = Sum{value};
    } else {
      slice[depth][line] = ToFloat(value);
    }
  }
}

// This is where every format joins the product. A thread decodes one run along a line.
__device__ __forceinline__ void StageDecoded(Slice<float>& slice, const TileLines& tile,
                                             std::int64_t first_depth) {
  constexpr int kRunsInLine = kDepth / kStagedByThread;
  const unsigned line = threadIdx.x / kRunsInLine;
  const unsigned depth = threadIdx.x % kRunsInLine * kStagedByThread;
  float values[kStagedByThread] = {};
  if (line < tile.count) {
    tile.lines.Decode(tile.group, tile.first + line, first_depth + depth, values);
  }
#pragma unroll
  for (int i = 0; i < kStagedByThread; ++i) slice[depth + i][line] = values[i];
}

template <typename Input, typename Sum>
__device__ __forceinline__ void Stage(Slice<Sum>& slice, const TileLines& tile,
                                      std::int64_t first_depth) {
  if constexpr (std::is_same_v<Input, Encoded>) {
    StageDecoded(slice, tile, first_depth);
  } else {
    StageElements<Input, Sum>(slice, tile, first_depth);
  }
}

template <typename Input, typename T>
__global__ void __launch_bounds__(kThreads)
    TiledProductKernel(const Product::Args args, const GroupGuard guard, std::int64_t tiles_down,
                       std::int64_t tiles) {
  using Sum = std::conditional_t<std::is_integral_v<Input>, std::int32_t, float>;
  __shared__ Slice<Sum> a_slice, b_slice;
  const int x = static_cast<int>(threadIdx.x % kSide), y = static_cast<int>(threadIdx.x / kSide);
  AllowNextKernel();
  WaitForPreviousKernel();
  if (blockIdx.x == 0) guard.CheckEnds(args);

  for (std::int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const RowTile tile = args.groups.Tile(index % tiles_down, args.m, kTile);
    if (tile.rows == 0) continue;
    const std::int64_t first_column = index / tiles_down * kTile;
    const TileLines a{args.RowsOfA(), tile.group, tile.first_row, tile.rows};
    const TileLines b{args.ColumnsOfB(), tile.group, first_column, args.n - first_column};
    const std::int64_t k = guard.HasWeights(args, tile) ? args.k : 0;
    Sum sums[kOwned * kOwned] = {};
    for (std::int64_t first_depth = 0; first_depth < k; first_depth += kDepth) {
      Stage<Input, Sum>(a_slice, a, first_depth);
      Stage<Input, Sum>(b_slice, b, first_depth);
      __syncthreads();
      // Summing each slice apart spares the long sums most of their roundings.
      Sum slice_sums[kOwned * kOwned] = {};
#pragma unroll 4
      for (int depth = 0; depth < kDepth; ++depth) {
#pragma unroll
        for (int i = 0; i < kOwned * kOwned; ++i) {
          slice_sums[i] +=
              a_slice[depth][y + i / kOwned * kSide] * b_slice[depth][x + i % kOwned * kSide];
        }
      }
#pragma unroll
      for (int i = 0; i < kOwned * kOwned; ++i) sums[i] += slice_sums[i];
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kOwned * kOwned; ++i) {
      const int row = y + i / kOwned * kSide, column = x + i % kOwned * kSide;
      if (row < a.count && column < b.count) {
        StoreSum<T>(args, tile, row, first_column + column, sums[i]);
      }
    }
  }
}

template <typename Input, typename T>
void LaunchTiles(const Context& context, const Product::Args& args) {
  const std::int64_t tiles_down = args.groups.CountTiles(args.m, kTile);
  const std::int64_t tiles = tiles_down * CeilDiv<std::int64_t>(args.n, kTile);
  Launch(context, TiledProductKernel<Input, T>, {GridFor(tiles), kThreads}, args,
         GroupGuard(context), tiles_down, tiles);
}

bool TiledProduct(const Context& context, const Product::Args& args) {
  DispatchFloat(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (args.b.IsEncoded()) return LaunchTiles<Encoded, T>(context, args);
    LaunchTiles<T, T>(context, args);
  });
  return true;
}

bool TiledInt8Product(const Context& context, const Product::Args& args) {
  DispatchHalfFloat(args.dtype,
                    [&](auto zero) { LaunchTiles<std::int8_t, decltype(zero)>(context, args); });
  return true;
}

INFINI_OPS_GPU_KERNEL(Product, TiledProduct, Level::kPortable,
                      Features(kFloats, kDecodedFactors, kTiledGroups,
                               Product::Feature::kFloat32Output, Product::Feature::kFloat32Addend),
                      /*priority=*/1);
INFINI_OPS_GPU_KERNEL(Product, TiledInt8Product, Level::kPortable, Features(DataType::kInt8));

}  // namespace
}  // namespace infini::ops::gpu
