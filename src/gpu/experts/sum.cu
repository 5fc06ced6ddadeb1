// A thread adds up one vector of one token's output.

#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/vector.cuh"
#include "primitives/experts/experts.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;  // In flight in each thread.

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads)
    SumKernel(const ExpertSum::Args args, const IndexGuard guard) {
  const std::int64_t vectors = args.width / kSize;
  AllowNextKernel();
  WaitForPreviousKernel();
  for (std::int64_t task = std::int64_t{kThreads} * blockIdx.x + threadIdx.x;
       task < args.num_tokens * vectors; task += std::int64_t{kThreads} * gridDim.x) {
    const std::int64_t token = task / vectors;
    const std::int64_t column = (task - token * vectors) * kSize;
    const T* input = static_cast<const T*>(args.input) + token * args.input_strides[0] +
                     column * args.input_strides[2];
    const auto counts = [&](std::int64_t k) {
      if (k >= args.top_k || !args.ids) return k < args.top_k;
      const std::int64_t id = args.ids.Id(token, k);
      return id >= 0 && (!args.expert_map || guard.Check(id, args.map_size)) && args.IsPresent(id);
    };

    float sums[kSize] = {};
    for (std::int64_t k = 0; k < args.top_k; k += kLoads) {
      Vector<T, kSize> terms[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (counts(k + i))
          terms[i] = Vector<T, kSize>::Load(input + (k + i) * args.input_strides[1]);
      }
#pragma unroll
      for (const auto& term : terms) {
#pragma unroll
        for (int j = 0; j < kSize; ++j) sums[j] += ToFloat(term[j]);
      }
    }
    Vector<T, kSize>::FromFloats(sums).Store(static_cast<T*>(args.output) +
                                             token * args.output_strides[0] +
                                             column * args.output_strides[1]);
  }
}

template <typename T>
bool HasWholeVectors(const ExpertSum::Args& args) {
  const std::int64_t steps =
      args.width | args.input_strides[0] | args.input_strides[1] | args.output_strides[0];
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(args.input) | reinterpret_cast<std::uintptr_t>(args.output);
  return args.input_strides[2] == 1 && args.output_strides[1] == 1 && steps % kVectorSize<T> == 0 &&
         addresses % kVectorBytes == 0;
}

bool SumInThreads(const Context& context, const ExpertSum::Args& args) {
  DispatchFloat(args.dtype, [&](auto x) {
    using T = decltype(x);
    const bool packed = HasWholeVectors<T>(args);
    const std::int64_t tasks = args.num_tokens * args.width / (packed ? kVectorSize<T> : 1);
    Launch(context, packed ? SumKernel<T, kVectorSize<T>> : SumKernel<T, 1>,
           {GridFor(CeilDiv<std::int64_t>(tasks, kThreads)), kThreads}, args,
           IndexGuard(context, "topk_ids"));
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertSum, SumInThreads, Level::kPortable,
                      Features(kFloats, experts::kIdTypes, ExpertSum::Feature::kIds,
                               ExpertSum::Feature::kExpertMap));

}  // namespace
}  // namespace infini::ops::gpu
