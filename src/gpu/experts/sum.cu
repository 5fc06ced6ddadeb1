// A thread adds up one vector of one token's output.

#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/vector.cuh"
#include "primitives/experts/experts.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 256;

// Where term `k` of a token lies along the input's second dimension, or -1 if it does not count.
__device__ std::int64_t RowOfTerm(const ExpertSum::Args& args, const IndexGuard& guard,
                                  std::int64_t token, std::int64_t k) {
  if (!args.ids) return k;
  const std::int64_t id = args.ids.Id(token, k);
  const bool is_valid = id >= 0 && (!args.expert_map || guard.Check(id, args.map_size));
  return is_valid && args.IsPresent(id) ? k : -1;
}

template <typename T, int kSize, bool kIsWeighted>
__global__ void __launch_bounds__(kThreads)
    SumKernel(const ExpertSum::Args args, const IndexGuard guard) {
  // In flight in each thread. A weighted term takes two loads, one after the other.
  constexpr int kLoads = kIsWeighted ? 8 : 4;
  const std::int64_t vectors = args.width / kSize;
  AllowNextKernel();
  if (!args.are_rows_settled) WaitForPreviousKernel();
  for (std::int64_t task = std::int64_t{kThreads} * blockIdx.x + threadIdx.x;
       task < args.num_tokens * vectors; task += std::int64_t{kThreads} * gridDim.x) {
    const std::int64_t token = task / vectors;
    const std::int64_t column = (task - token * vectors) * kSize;
    const T* input = static_cast<const T*>(args.input) + token * args.input_strides[0] +
                     column * args.input_strides[2];
    float sums[kSize] = {};
    for (std::int64_t k = 0; k < args.top_k; k += kLoads) {
      std::int64_t rows[kLoads];
      float weights[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const std::int64_t term = min(k + i, args.top_k - 1);
        rows[i] = kIsWeighted ? args.rows[token * args.top_k + term]
                              : RowOfTerm(args, guard, token, term);
        const auto* const all_weights = static_cast<const float*>(args.weights.data);
        weights[i] = kIsWeighted ? all_weights[args.weights.Offset(token, term)] : 1;
      }
      const auto counts = [&](int i) { return k + i < args.top_k && rows[i] >= 0; };
      const T* addresses[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) addresses[i] = input + rows[i] * args.input_strides[1];
      if (kIsWeighted) WaitForPreviousKernel();
      Vector<T, kSize> terms[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (counts(i)) terms[i] = Vector<T, kSize>::Load(addresses[i]);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const float weight = kIsWeighted && !counts(i) ? 0 : weights[i];
#pragma unroll
        for (int j = 0; j < kSize; ++j) sums[j] = fmaf(weight, ToFloat(terms[i][j]), sums[j]);
      }
    }
    Vector<T, kSize>::FromFloats(sums).Store(static_cast<T*>(args.output) +
                                             token * args.output_strides[0] +
                                             column * args.output_strides[1]);
  }
}

template <typename T, int kSize>
void LaunchSum(const Context& context, const ExpertSum::Args& args) {
  const std::int64_t tasks = args.num_tokens * args.width / kSize;
  Launch(context, args.weights ? SumKernel<T, kSize, true> : SumKernel<T, kSize, false>,
         {GridFor(CeilDiv<std::int64_t>(tasks, kThreads)), kThreads}, args,
         IndexGuard(context, "topk_ids"));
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
    if (HasWholeVectors<T>(args)) return LaunchSum<T, kVectorSize<T>>(context, args);
    LaunchSum<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(ExpertSum, SumInThreads, Level::kPortable,
                      Features(kFloats, experts::kIdTypes, ExpertSum::Feature::kIds,
                               ExpertSum::Feature::kExpertMap, ExpertSum::Feature::kWeightedRows));

}  // namespace
}  // namespace infini::ops::gpu
