// The commonest routing: a renormalized softmax with no bias. Its weights need only the chosen
// logits. So a warp holds a token's keys in registers, and takes each expert with one reduction.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "primitives/experts/experts.h"

namespace infini::ops::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kMostKeys = 16;  // Of a lane.
constexpr std::uint32_t kIdBits = experts::kMaxExperts - 1;

// A 16-bit logit needs only the upper half of an `OrderKey`, and leaves room there for the id.
template <typename T>
using KeyFor = std::conditional_t<sizeof(T) == 2, std::uint32_t, OrderKey>;

template <typename Key>
__device__ Key KeyOfLogit(float logit, int expert) {
  const OrderKey key = KeyOf(logit > -HUGE_VALF ? logit + 0.0F : -HUGE_VALF, expert);
  if constexpr (std::is_same_v<Key, OrderKey>) {
    return key;
  } else {
    return (static_cast<Key>(key >> 32) & ~kIdBits) | expert;
  }
}

__device__ float LogitOf(OrderKey key) { return ValueOf(key); }
__device__ float LogitOf(std::uint32_t key) { return BitCast<float>(Descending(key) & ~kIdBits); }

// The first of a warp's keys from `floor` on. Those below it wrap around, and so come last.
template <typename Key, int kKeys>
__device__ __forceinline__ Key FirstFrom(Key floor, const Key (&keys)[kKeys]) {
  Key distances[kKeys];
#pragma unroll
  for (int i = 0; i < kKeys; ++i) distances[i] = keys[i] - floor;
#pragma unroll
  for (int i = kKeys - 1; i > 0; --i) {  // As a tree, since a lone warp waits for each step.
    distances[i & (i - 1)] = std::min(distances[i & (i - 1)], distances[i]);
  }
  return floor + WarpMin(distances[0]);
}

template <typename T, int kKeys>
__global__ void RegisterRouteKernel(const ExpertRouting::Args args) {
  using Key = KeyFor<T>;
  const int lane = threadIdx.x % kWarpSize;
  AllowNextKernel();
  WaitForPreviousKernel();

  for (std::int64_t token = std::int64_t{kWarps} * blockIdx.x + threadIdx.x / kWarpSize;
       token < args.num_tokens; token += std::int64_t{kWarps} * gridDim.x) {
    const T* logits = static_cast<const T*>(args.logits.data) + args.logits.Offset(token);
    Key keys[kKeys];
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      // Past the row's end, the last expert's key comes again, and is still taken only once.
      const int expert = std::min(i * kWarpSize + lane, args.num_experts - 1);
      const float logit = ToFloat(logits[expert]);
      keys[i] = KeyOfLogit<Key>(logit, expert);
      has_nan |= isnan(logit);
    }

    const Key best = FirstFrom(Key{0}, keys);
    Key taken = best, own = best;  // Lane `i` keeps the expert of place `i`.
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
  const int keys = CeilDiv(args.num_experts, kWarpSize);
  if (args.scoring != experts::Scoring::kSoftmax || !args.renormalize || args.top_k > kWarpSize ||
      keys > kMostKeys || args.logits.column_stride != 1) {
    return false;
  }
  const auto kernel = DispatchFloat(args.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (keys <= 1) return RegisterRouteKernel<T, 1>;
    if (keys <= 4) return RegisterRouteKernel<T, 4>;
    return keys <= 8 ? RegisterRouteKernel<T, 8> : RegisterRouteKernel<T, kMostKeys>;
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
