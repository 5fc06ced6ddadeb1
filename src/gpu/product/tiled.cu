// Products with any strides, behind every faster kernel. A block owns a square tile of `out` at a
// time and stages slices of both operands in shared memory; a thread owns a 4 x 4 lattice of it.

#include <cstdlib>
#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/product/epilogue.cuh"

namespace infini::ops::gpu {
namespace {

constexpr int kSide = 16;  // Threads along each side of the tile.
constexpr int kOwned = 4;
constexpr int kTile = kSide * kOwned;
constexpr int kThreads = kSide * kSide;
constexpr int kDepth = 16;

// An operand as `count` lines, rows of `a` or columns of `b`, that the sum runs along.
struct Lines {
  const void* data;
  std::int64_t batch_stride;
  std::int64_t line_stride;
  std::int64_t depth_stride;
  std::int64_t count;
  bool is_dense_in_depth = std::abs(depth_stride) < std::abs(line_stride);
};

template <typename Sum>
using Slice = Sum[kDepth][kTile + 1];  // Padded, so that stores along the depth spread over banks.

template <typename Input, typename Sum>
__device__ __forceinline__ void Stage(Slice<Sum>& slice, const Lines& lines, std::int64_t batch,
                                      std::int64_t first_line, std::int64_t first_depth,
                                      std::int64_t k) {
  const Input* data = static_cast<const Input*>(lines.data) + batch * lines.batch_stride;
#pragma unroll
  for (int pass = 0; pass < kTile * kDepth / kThreads; ++pass) {
    const unsigned i = pass * kThreads + threadIdx.x;
    const unsigned line = lines.is_dense_in_depth ? i / kDepth : i % kTile;
    const unsigned depth = lines.is_dense_in_depth ? i % kDepth : i / kTile;
    Input value{};
    if (first_line + line < lines.count && first_depth + depth < k) {
      value = data[(first_line + line) * lines.line_stride +
                   (first_depth + depth) * lines.depth_stride];
    }
    if constexpr (std::is_integral_v<Input>) {
      slice[depth][line] = Sum{value};
    } else {
      slice[depth][line] = ToFloat(value);
    }
  }
}

template <typename Input, typename Output, typename Args>
__global__ void __launch_bounds__(kThreads)
    TiledProductKernel(const Args args, const Lines a, const Lines b, std::int64_t tiles) {
  using Sum = std::conditional_t<std::is_integral_v<Input>, std::int32_t, float>;
  __shared__ Slice<Sum> a_slice, b_slice;
  const unsigned x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const auto tiles_down = CeilDiv<std::int64_t>(args.m, kTile);
  const auto tiles_across = CeilDiv<std::int64_t>(args.n, kTile);
  AllowNextKernel();
  WaitForPreviousKernel();

  for (std::int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const std::int64_t first_row = tile % tiles_down * kTile;
    const std::int64_t first_column = tile / tiles_down % tiles_across * kTile;
    const std::int64_t batch = tile / tiles_down / tiles_across;
    Sum sums[kOwned][kOwned] = {};
    for (std::int64_t first_depth = 0; first_depth < args.k; first_depth += kDepth) {
      Stage<Input, Sum>(a_slice, a, batch, first_row, first_depth, args.k);
      Stage<Input, Sum>(b_slice, b, batch, first_column, first_depth, args.k);
      __syncthreads();
#pragma unroll 4
      for (int depth = 0; depth < kDepth; ++depth) {
#pragma unroll
        for (int i = 0; i < kOwned * kOwned; ++i) {
          sums[i / kOwned][i % kOwned] +=
              a_slice[depth][y + i / kOwned * kSide] * b_slice[depth][x + i % kOwned * kSide];
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kOwned * kOwned; ++i) {
      const std::int64_t row = first_row + y + i / kOwned * kSide;
      const std::int64_t column = first_column + x + i % kOwned * kSide;
      if (row < args.m && column < args.n) {
        StoreSum<Output>(args, batch, row, column, sums[i / kOwned][i % kOwned]);
      }
    }
  }
}

template <typename Input, typename Output, typename Args>
void LaunchTiles(const Context& context, const Args& args, std::int64_t batch) {
  const Lines a{args.a.data, args.a.batch_stride, args.a.row_stride, args.a.column_stride, args.m};
  const Lines b{args.b.data, args.b.batch_stride, args.b.column_stride, args.b.row_stride, args.n};
  const std::int64_t tiles =
      batch * CeilDiv<std::int64_t>(args.m, kTile) * CeilDiv<std::int64_t>(args.n, kTile);
  Launch(context, TiledProductKernel<Input, Output, Args>, {GridFor(tiles), kThreads}, args, a, b,
         tiles);
}

bool TiledProduct(const Context& context, const MatrixProduct::Args& args) {
  DispatchFloat(args.dtype, [&](auto zero) {
    LaunchTiles<decltype(zero), decltype(zero)>(context, args, args.batch);
  });
  return true;
}

bool TiledInt8Product(const Context& context, const ScaledInt8Product::Args& args) {
  args.dtype == DataType::kFloat16 ? LaunchTiles<std::int8_t, Half>(context, args, 1)
                                   : LaunchTiles<std::int8_t, BFloat16>(context, args, 1);
  return true;
}

INFINI_OPS_GPU_KERNEL(MatrixProduct, TiledProduct, Level::kPortable, Features());
INFINI_OPS_GPU_KERNEL(ScaledInt8Product, TiledInt8Product, Level::kPortable, Features());

}  // namespace
}  // namespace infini::ops::gpu
