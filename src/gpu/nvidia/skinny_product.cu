// `linear` for up to 16 rows with `mma.sync`. Weights take the instruction's 16-row side and tokens
// its 8-wide side. A block owns 16 weight rows per 8 tokens; its warps share the sum, and add
// their parts in a fixed order.
//
// The order of a sum is free, so a lane loads 16 contiguous bytes of weights and of input straight
// into its fragments, and nothing passes through shared memory.

#include <cstdint>

#include "gpu/launch.h"
#include "gpu/nvidia/ptx.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/layout.h"
#include "ops/gated_product.h"

namespace infini::ops::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kLoads = 4;       // In flight per lane and row.
constexpr int kLoadDepth = 32;  // Four lanes cover this much of a row with one load each.
constexpr int kWarpDepth = kLoads * kLoadDepth;
constexpr int kMaxTokens = 16;

// Weights are read once, so they leave L1 to the input.
__device__ __forceinline__ uint4 LoadOnce(const void* address) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

// A tile of weights is two groups of 8 rows. In a gated product they are a gate's and its up's.
template <typename T, int kTiles>
__global__ void __launch_bounds__(kWarps * 32)
    SkinnyProductKernel(const MatrixProduct::Args args, bool is_gated) {
  __shared__ float4 parts[kWarps][kTiles * kTiles][32];
  const int warp = static_cast<int>(threadIdx.x / 32), lane = static_cast<int>(threadIdx.x % 32);
  const std::int64_t columns = is_gated ? args.n / 2 : args.n;
  const auto column_of = [&](int tile, int group) {
    const std::int64_t index = std::int64_t{blockIdx.x} * kTiles + tile;
    return (is_gated ? index * 8 : index * 16 + group * 8) + lane / 4;
  };

  // Rows and tokens past the end repeat the last one, and are dropped at the store.
  const T* weights[kTiles][2];
  const T* inputs[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    inputs[tile] = args.a.At<const T>(0, min(std::int64_t{tile * 8 + lane / 4}, args.m - 1), 0);
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const std::int64_t column = min(column_of(tile, group), columns - 1);
      weights[tile][group] = args.b.At<const T>(0, 0, column + (is_gated ? group * columns : 0));
      const int line = (warp * 4 + lane % 4) * 64;
      if (line < args.k) Prefetch(weights[tile][group] + line);
    }
  }
  WaitForPreviousKernel();

  float sums[kTiles][kTiles][4] = {};  // By weight tile and token tile.
  for (std::int64_t first = warp * kWarpDepth; first < args.k; first += kWarps * kWarpDepth) {
    uint4 w[kLoads][kTiles][2] = {}, x[kLoads][kTiles] = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const std::int64_t depth = first + load * kLoadDepth + lane % 4 * 8;
      if (depth >= args.k) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        w[load][tile][0] = LoadOnce(weights[tile][0] + depth);
        w[load][tile][1] = LoadOnce(weights[tile][1] + depth);
        x[load][tile] = *reinterpret_cast<const uint4*>(inputs[tile] + depth);
      }
    }
    if (first + kWarps * kWarpDepth >= args.k) AllowNextKernel();
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int i = 0; i < kTiles * kTiles; ++i) {
        const auto& [top, bottom] = w[load][i / kTiles];
        const uint4& tokens = x[load][i % kTiles];
        float* sum = sums[i / kTiles][i % kTiles];
        Mma<T>(sum, {top.x, bottom.x, top.y, bottom.y}, tokens.x, tokens.y);
        Mma<T>(sum, {top.z, bottom.z, top.w, bottom.w}, tokens.z, tokens.w);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kTiles * kTiles; ++i) {
    parts[warp][i][lane] = BitCast<float4>(sums[i / kTiles][i % kTiles]);
  }
  __syncthreads();
  if (warp >= kTiles * kTiles) return;
  float total[2][2] = {};  // By group and token.
  for (const auto& of_warp : parts) {
    const float4 part = of_warp[warp][lane];
    total[0][0] += part.x;
    total[0][1] += part.y;
    total[1][0] += part.z;
    total[1][1] += part.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int group = i / 2, token = warp % kTiles * 8 + lane % 4 * 2 + i % 2;
    const std::int64_t column = column_of(warp / kTiles, group);
    if (token >= args.m || column >= columns) continue;
    if (!is_gated) {
      StoreSum<T>(args, 0, token, column, total[group][i % 2]);
    } else if (group == 0) {
      *args.out.At<T>(0, token, column) =
          SiluTimes(FinishSum<T>(args, 0, token, column, total[0][i % 2]),
                    FinishSum<T>(args, 0, token, column + columns, total[1][i % 2]));
    }
  }
}

bool LaunchSkinny(const Context& context, const MatrixProduct::Args& args, bool is_gated) {
  if (args.dtype == DataType::kFloat32 || args.m > kMaxTokens || args.n > INT32_MAX ||
      !IsVectorLinear(args)) {
    return false;
  }
  const int tiles = args.m <= 8 ? 1 : 2;
  const auto kernel =
      args.dtype == DataType::kFloat16
          ? (tiles == 1 ? SkinnyProductKernel<Half, 1> : SkinnyProductKernel<Half, 2>)
          : (tiles == 1 ? SkinnyProductKernel<BFloat16, 1> : SkinnyProductKernel<BFloat16, 2>);
  const auto blocks = static_cast<unsigned>(CeilDiv<std::int64_t>(args.n, 16 * tiles));
  Launch(context, kernel, {blocks, kWarps * 32}, args, is_gated);
  return true;
}

bool SkinnyProduct(const Context& context, const MatrixProduct::Args& args) {
  return LaunchSkinny(context, args, /*is_gated=*/false);
}

bool SkinnyGatedProduct(const Context& context, const GatedProduct::Args& args) {
  return LaunchSkinny(context, args.product, /*is_gated=*/true);
}

INFINI_OPS_GPU_KERNEL(MatrixProduct, SkinnyProduct, Level::kSm80, /*priority=*/1);
INFINI_OPS_GPU_KERNEL(GatedProduct, SkinnyGatedProduct, Level::kSm80);

}  // namespace
}  // namespace infini::ops::gpu
