// The commonest routing: a renormalized softmax of 16-bit logits, with no bias. Its weights need
// only the chosen logits, and a logit and its id fit one word. So a warp holds a token's keys in
// registers, and takes each expert with one reduction.

#include <algorithm>
#include <cstdint>

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "primitives/experts/experts.h"

namespace infini::ops::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kFewKeys = 4, kMostKeys = 16;  // Of a lane.

// The upper half of an `OrderKey`, with the id in the low bits that a 16-bit float leaves unused.
using NarrowKey = std::uint32_t;
constexpr NarrowKey kIdBits = experts::kMaxExperts - 1;

__device__ NarrowKey NarrowKeyOf(float logit, int expert) {
  const float merit = logit > -HUGE_VALF ? logit + 0.0F : -HUGE_VALF;
  return (Descending(BitCast<std::uint32_t>(merit)) & ~kIdBits) | expert;
}

__device__ float LogitOf(NarrowKey key) { return BitCast<float>(Descending(key) & ~kIdBits); }

__device__ NarrowKey LeastInWarp(NarrowKey key) {
#ifdef INFINI_OPS_PTX
  return __reduce_min_sync(kAllLanes, key);
#else
  return ~WarpReduce(~key, Max{});
#endif
}

// The first of a warp's keys from `floor` on. Those below it wrap around, and so come last.
template <int kKeys>
__device__ __forceinline__ NarrowKey FirstFrom(NarrowKey floor, const NarrowKey (&keys)[kKeys]) {
  NarrowKey distance = UINT32_MAX;
#pragma unroll
  for (const NarrowKey key : keys) distance = std::min(distance, key - floor);
  return floor + LeastInWarp(distance);
}

template <typename T, int kKeys>
__global__ void NarrowRouteKernel(const ExpertRouting::Args args) {
  const int lane = threadIdx.x % kWarpSize;
  AllowNextKernel();
  WaitForPreviousKernel();

  for (std::int64_t token = std::int64_t{kWarps} * blockIdx.x + threadIdx.x / kWarpSize;
       token < args.num_tokens; token += std::int64_t{kWarps} * gridDim.x) {
    const T* logits = static_cast<const T*>(args.logits.data) + args.logits.Offset(token);
    NarrowKey keys[kKeys];
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      // Past the row's end, the last expert's key comes again, and is still taken only once.
      const int expert = std::min(i * kWarpSize + lane, args.num_experts - 1);
      const float logit = ToFloat(logits[expert]);
      keys[i] = NarrowKeyOf(logit, expert);
      has_nan |= isnan(logit);
    }

    const NarrowKey best = FirstFrom(0, keys);
    NarrowKey taken = best, own = best;  // Lane `i` keeps the expert of place `i`.
#pragma unroll 1
    for (int place = 1; place < args.top_k; ++place) {
      taken = FirstFrom(taken + 1, keys);
      if (lane == place) own = taken;
    }
    const float score = lane < args.top_k ? expf(LogitOf(own) - LogitOf(best)) : 0;
    const float sum = WarpReduce(has_nan ? NAN : score, Sum{});
    if (lane < args.top_k) args.Store(token, lane, static_cast<int>(own & kIdBits), score, sum);
  }
}

bool RouteInRegisters(const Context& context, const ExpertRouting::Args& args) {
  if (args.scoring != experts::Scoring::kSoftmax || !args.renormalize || args.top_k > kWarpSize ||
      args.num_experts > kMostKeys * kWarpSize || args.logits.column_stride != 1 ||
      args.logits.dtype == DataType::kFloat32) {
    return false;
  }
  const auto kernel = DispatchHalfFloat(args.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    return args.num_experts <= kFewKeys * kWarpSize ? NarrowRouteKernel<T, kFewKeys>
                                                    : NarrowRouteKernel<T, kMostKeys>;
  });
  Launch(context, kernel,
         {GridFor(CeilDiv<std::int64_t>(args.num_tokens, kWarps)), kWarps * kWarpSize}, args);
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertRouting, RouteInRegisters, Level::kPortable,
                      Features(kFloats, experts::kIdTypes, ExpertRouting::Feature::kSoftmax,
                               ExpertRouting::Feature::kRenormalize,
                               ExpertRouting::Feature::kSources, ExpertRouting::Feature::kPadding),
                      /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu
