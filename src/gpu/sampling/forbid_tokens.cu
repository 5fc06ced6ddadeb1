// A thread owns a few vectors of logits. One that is forbidden whole takes a single store.

#include "gpu/base/index_guard.h"
#include "gpu/base/vector.cuh"
#include "gpu/sampling/token_groups.cuh"
#include "primitives/sampling/forbid_tokens.h"

namespace infini::ops::gpu {
namespace {

constexpr int kGroups = TokenGroups::kMostPerThread;
constexpr int kWordBits = ForbidTokens::kWordBits;

// `forbidden` has a bit for each of a vector's logits, from its lowest.
template <typename T>
__device__ __forceinline__ void Forbid(T* logits, std::int64_t stride, unsigned forbidden) {
  constexpr int kSize = kVectorSize<T>;
  constexpr unsigned kWhole = (1U << kSize) - 1;
  if ((forbidden & kWhole) == 0) return;
  const bool is_vector =
      stride == 1 && reinterpret_cast<std::uintptr_t>(logits) % kVectorBytes == 0;
  if (is_vector && (forbidden & kWhole) == kWhole) {
    Vector<T, kSize>::Generate([](int /*i*/) { return -HUGE_VALF; }).Store(logits);
    return;
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if ((forbidden >> i & 1) != 0) logits[i * stride] = FromFloat<T>(-HUGE_VALF);
  }
}

template <typename T>
__global__ void __launch_bounds__(kItemThreads)
    ForbidKernel(const ForbidTokens::Args args, const TokenGroups groups, const IndexGuard guard) {
  ForEachPlannedItem(groups.items(), [&](std::int64_t mask) {
    const std::int64_t first = groups.Split(mask);
    if (groups.is_small() && first / kWordBits < args.words) {
      Prefetch(args.bitmask.At(mask, first / kWordBits));
    }
    return [&, mask, first] {
      const std::int64_t row = args.RowOf(mask);
      unsigned forbidden[kGroups] = {};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const auto token = static_cast<std::uint64_t>(first + group * groups.Step());
        if (token >= static_cast<std::uint64_t>(args.logits.vocabulary)) continue;
        forbidden[group] = args.Forbidden(mask, token / kWordBits) >> token % kWordBits;
      }
      if (row < 0 || row >= args.logits.rows) {
        if (row != sampling::kNone && first == 0) guard.Report(row, args.logits.rows);
        return;
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        Forbid(args.logits.At<T>(row, first + group * groups.Step()), args.logits.token_stride,
               forbidden[group]);
      }
    };
  });
}

bool ForbidByVectors(const Context& context, const ForbidTokens::Args& args) {
  sampling::DispatchAnyFloat(args.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    const TokenGroups groups(context, args.masks, args.logits.vocabulary, kVectorSize<T>);
    Launch(context, ForbidKernel<T>, ShapeForItems(groups.items()), args, groups,
           IndexGuard(context, "indices"));
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(ForbidTokens, ForbidByVectors, Level::kPortable,
                      Features(sampling::kAnyFloats, kIndexTypes, ForbidTokens::Feature::kIndices));

}  // namespace
}  // namespace infini::ops::gpu
