// A block summarizes one row of the mask at a time.

#include "gpu/attention/sm90/prefill/mask_spans.cuh"

#include "primitives/attention/score.h"

namespace infini::ops::gpu::prefill {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// A set of keys, which is a range if it has as many as its bounds hold.
struct KeySet {
  __device__ void Add(KeySet other) {
    begin = min(begin, other.begin);
    end = max(end, other.end);
    count += other.count;
  }

  __device__ KeySet OfWarp() const {
    return {__reduce_min_sync(kAllLanes, begin), __reduce_max_sync(kAllLanes, end),
            __reduce_add_sync(kAllLanes, count)};
  }

  __device__ static KeySet Empty() { return {INT_MAX, 0, 0}; }

  int begin;
  int end;
  int count;
};

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    SummarizeMaskKernel(attention::Operand mask, int num_keys, MaskSpans spans) {
  __shared__ KeySet seen_of_warp[kWarps], unmasked_of_warp[kWarps];
  AllowNextKernel();
  WaitForPreviousKernel();
  for (int64_t row = blockIdx.x; row < spans.size(); row += gridDim.x) {
    const Element* const elements =
        mask.Row<const Element>(row / spans.queries(), row % spans.queries(), 0);
    KeySet seen = KeySet::Empty(), unmasked = KeySet::Empty();
#pragma unroll 16
    for (int key = static_cast<int>(threadIdx.x); key < num_keys; key += kThreads) {
      const float bias = attention::Masked(0.0F, elements[key]);
      if (bias != attention::kNoScore) seen.Add({key, key + 1, 1});
      if (bias == 0) unmasked.Add({key, key + 1, 1});
    }
    seen = seen.OfWarp();
    unmasked = unmasked.OfWarp();
    if (threadIdx.x % kWarpSize == 0) {
      seen_of_warp[threadIdx.x / kWarpSize] = seen;
      unmasked_of_warp[threadIdx.x / kWarpSize] = unmasked;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < kWarps; ++warp) {
        seen.Add(seen_of_warp[warp]);
        unmasked.Add(unmasked_of_warp[warp]);
      }
      if (unmasked.count != unmasked.end - unmasked.begin) unmasked = KeySet::Empty();
      spans[row] = {{seen.begin, seen.end}, {unmasked.begin, unmasked.end}};
    }
    __syncthreads();
  }
}

}  // namespace

void SummarizeMask(const Context& context, const Attention::Args& args, const MaskSpans& spans) {
  if (spans.size() == 0) return;
  const auto launch = [&](auto zero) {
    Launch(context, SummarizeMaskKernel<decltype(zero)>, {GridFor(spans.size()), kThreads},
           args.mask, args.max_keys, spans);
  };
  if (args.mask_dtype == DataType::kBool) return launch(uint8_t{});
  DispatchFloat(args.mask_dtype, launch);
}

}  // namespace infini::ops::gpu::prefill
