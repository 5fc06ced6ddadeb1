// `linear` for few rows without tensor cores. A warp owns one column of `out` and `kDotRows` rows
// at a time, and its lanes share the sum. Groups of rows that follow find the weights in the cache.

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/layout.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMaxRows = 8 * kDotRows;

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) DotProductKernel(const Product::Args args) {
  using Vec = Vector<T, kSize>;
  constexpr int kLoadsInFlight = kSize == 1 ? 16 : 4;
  constexpr int kWarpStep = kWarpSize * kSize;
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  const std::int64_t first_row = blockIdx.x * kDotRows;
  AllowNextKernel();
  WaitForPreviousKernel();

  for (std::int64_t column = blockIdx.y * kWarps + threadIdx.x / kWarpSize; column < args.n;
       column += gridDim.y * kWarps) {
    const T* weight = args.b.At<const T>(0, 0, column);
    float sums[kDotRows] = {};
    for (std::int64_t first = lane * kSize; first < args.k; first += kLoadsInFlight * kWarpStep) {
      Vec weights[kLoadsInFlight] = {};
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) {
        const std::int64_t depth = first + load * kWarpStep;
        if (depth < args.k) weights[load] = Vec::Load(weight + depth);
      }
#pragma unroll
      for (int row = 0; row < kDotRows; ++row) {
        if (first_row + row >= args.m) break;
        const T* input = args.a.At<const T>(0, first_row + row, 0);
#pragma unroll
        for (int load = 0; load < kLoadsInFlight; ++load) {
          const std::int64_t depth = first + load * kWarpStep;
          const Vec x = depth < args.k ? Vec::Load(input + depth) : Vec{};
#pragma unroll
          for (int i = 0; i < kSize; ++i) {
            sums[row] = fmaf(ToFloat(x[i]), ToFloat(weights[load][i]), sums[row]);
          }
        }
      }
    }
#pragma unroll
    for (int row = 0; row < kDotRows; ++row) {
      const float sum = WarpReduce(sums[row], Sum());
      if (lane == row && first_row + row < args.m) {
        StoreSum<T>(args, {0, first_row + row, column}, sum);
      }
    }
  }
}

bool DotProduct(const Context& context, const Product::Args& args) {
  if (!IsLinear(args) || args.m > kMaxRows) return false;
  constexpr std::int64_t kMaxGridY = 65535;
  const auto column_blocks = CeilDiv<std::int64_t>(args.n, kWarps);
  const dim3 grid(static_cast<unsigned>(CeilDiv<std::int64_t>(args.m, kDotRows)),
                  static_cast<unsigned>(column_blocks < kMaxGridY ? column_blocks : kMaxGridY));
  DispatchFloat(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    Launch(context,
           IsVectorLinear(args) ? DotProductKernel<T, kVectorSize<T>> : DotProductKernel<T, 1>,
           {grid, kThreads}, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(Product, DotProduct, Level::kPortable,
                      Features(kFloats, Product::Feature::kFloat32Output), /*priority=*/2);

}  // namespace
}  // namespace infini::ops::gpu
