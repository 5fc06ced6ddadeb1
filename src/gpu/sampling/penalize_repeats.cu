// A thread owns one logit, and its place in the masks.

#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "primitives/sampling/penalize_repeats.h"

namespace infini::ops::gpu {
namespace {

template <typename T>
__global__ void __launch_bounds__(kItemThreads)
    PenalizeKernel(const PenalizeRepeats::Args args, const Divisor vocabulary,
                   const IndexGuard guard) {
  ForEachItem(args.batch * args.vocabulary, [&](std::int64_t row) {
    const std::int64_t token = vocabulary.Split(row);
    const std::int64_t last = args.has_last_tokens ? args.last_tokens(row) : -1;
    if (args.has_last_tokens && token == 0) guard.Check(last, args.vocabulary);
    args.Apply<T>(row, token, token == last);
  });
}

bool PenalizeInThreads(const Context& context, const PenalizeRepeats::Args& args) {
  DispatchFloat(args.dtype, [&](auto zero) {
    Launch(context, PenalizeKernel<decltype(zero)>, ShapeForItems(args.batch * args.vocabulary),
           args, Divisor(args.vocabulary), IndexGuard(context, "last_tokens"));
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(PenalizeRepeats, PenalizeInThreads, Level::kPortable,
                      Features(kFloats, kIndexTypes, PenalizeRepeats::Feature::kLastTokens));

}  // namespace
}  // namespace infini::ops::gpu
