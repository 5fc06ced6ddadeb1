// `linear` for up to 16 rows with `mma.sync`. Weights take the instruction's 16-row side and tokens
// its 8-wide side. A block owns 16 weight rows; its warps share the sum, and add their parts in a
// fixed order.
//
// The order of a sum is free, so a lane loads 16 contiguous bytes of weights and of input straight
// into its fragments, and nothing passes through shared memory.

#include <algorithm>
#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm80/ptx.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/layout.h"

namespace infini::ops::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kLoadDepth = 32;  // Four lanes cover this much of a row with one load each.
constexpr int kMaxTokens = 16;

// Weights are read once, so they leave L1 and L2 to what is read again.
__device__ __forceinline__ uint4 LoadOnce(const void* address) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  uint4 value;
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
      : "l"(address), "l"(policy));
  return value;
}

// The 16 rows are two halves of 8. In a gated product they are a gate's and its up's. A token
// tile is the 8 tokens of one instruction.
template <typename T, int kTokenTiles>
__global__ void __launch_bounds__(kWarps * 32, 2) SkinnyProductKernel(const Product::Args args) {
  constexpr int kLoads = 8 / kTokenTiles;  // In flight per lane and row.
  constexpr int kWarpDepth = kLoads * kLoadDepth;
  __shared__ float4 parts[kWarps][kTokenTiles][32];
  const int warp = static_cast<int>(threadIdx.x / 32), lane = Lane();
  const int k = static_cast<int>(args.k);
  const bool is_gated = args.epilogue.is_gated;
  const std::int64_t columns = args.OutColumns();
  const auto column_of = [&](int half) {
    return std::int64_t{is_gated ? blockIdx.x : blockIdx.x * 2 + half} * 8 + AccumulatorRow(0);
  };

  // Rows and tokens past the end repeat the last one, and are dropped at the store.
  const T* weights[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const std::int64_t column = min(column_of(half), columns - 1);
    weights[half] = args.b.At<const T>(0, 0, column + (is_gated ? half * columns : 0));
    const int line = (warp * 4 + lane % 4) * 64;
    if (warp < 2 && line < k) Prefetch(weights[half] + line);
  }
  const T* inputs[kTokenTiles];
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    inputs[tile] = args.a.At<const T>(0, min(std::int64_t{tile * 8 + lane / 4}, args.m - 1), 0);
  }
  WaitForPreviousKernel();

  float sums[kTokenTiles][4] = {};
#pragma unroll 1
  for (int first = warp * kWarpDepth; first < k; first += kWarps * kWarpDepth) {
    const int lane_first = first + lane % 4 * 8;
    uint4 w[kLoads][2] = {}, x[kLoads][kTokenTiles] = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (lane_first + load * kLoadDepth >= k) continue;
      w[load][0] = LoadOnce(weights[0] + lane_first + load * kLoadDepth);
      w[load][1] = LoadOnce(weights[1] + lane_first + load * kLoadDepth);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        x[load][tile] =
            *reinterpret_cast<const uint4*>(inputs[tile] + lane_first + load * kLoadDepth);
      }
    }
    if (first + kWarps * kWarpDepth >= k) AllowNextKernel();
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const auto& [top, bottom] = w[load];
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const uint4& tokens = x[load][tile];
        Mma<T>(sums[tile], {top.x, bottom.x, top.y, bottom.y}, tokens.x, tokens.y);
        Mma<T>(sums[tile], {top.z, bottom.z, top.w, bottom.w}, tokens.z, tokens.w);
      }
    }
  }

#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    parts[warp][tile][lane] = BitCast<float4>(sums[tile]);
  }
  __syncthreads();
  if (warp >= kTokenTiles) return;
  float total[2][2] = {};  // By half and token.
  for (const auto& of_warp : parts) {
    const float4 part = of_warp[warp][lane];
    total[0][0] += part.x;
    total[0][1] += part.y;
    total[1][0] += part.z;
    total[1][1] += part.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, token = warp * 8 + AccumulatorColumn(i);
    const std::int64_t column = column_of(half);
    if (token >= args.m || column >= columns) continue;
    if (!is_gated) {
      StoreSum<T>(args, {0, token, column}, total[half][i % 2]);
    } else if (half == 0) {
      const T gate = FromFloat<T>(FinishSum<T>(args, {0, token, column}, total[0][i % 2]));
      const T up = FromFloat<T>(FinishSum<T>(args, {0, token, column + columns}, total[1][i % 2]));
      *args.out.At<T>(0, token, column) = FusedGate(args.epilogue, gate, up);
    }
  }
}

bool SkinnyProduct(const Context& context, const Product::Args& args) {
  if (args.m > kMaxTokens || std::max(args.n, args.k) > INT32_MAX / 2 || !IsVectorLinear(args)) {
    return false;
  }
  const auto blocks = static_cast<unsigned>(CeilDiv<std::int64_t>(args.n, 16));
  DispatchHalfFloat(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    Launch(context, args.m <= 8 ? SkinnyProductKernel<T, 1> : SkinnyProductKernel<T, 2>,
           {blocks, kWarps * 32}, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(Product, SkinnyProduct, Level::kSm80,
                      Features(kHalfFloats, kFusedActivation, Product::Feature::kFloat32Output),
                      /*priority=*/3);

}  // namespace
}  // namespace infini::ops::gpu
