// A thread owns a few groups of tokens. It loads all their counts and marks at once, and then the
// logits of only those that were seen. A small call has no time for that second round of loads.

#include "gpu/base/index_guard.h"
#include "gpu/base/vector.cuh"
#include "gpu/sampling/token_groups.cuh"
#include "primitives/sampling/penalize_counts.h"

namespace infini::ops::gpu {
namespace {

constexpr int kGroups = TokenGroups::kMostPerThread;
constexpr int kWideGroup = kVectorSize<std::int32_t>;

// A bit for each token of the thread's groups that was seen.
template <int kSize>
__device__ unsigned FindSeen(const PenalizeCounts::Args& args, std::int64_t row, std::int64_t first,
                             std::int64_t step) {
  Vector<std::int32_t, kSize> counts[kGroups] = {};
  Vector<std::uint8_t, kSize> marks[kGroups] = {};
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const std::int64_t token = first + group * step;
    if (token >= args.logits.vocabulary) continue;
    counts[group] = Vector<std::int32_t, kSize>::Load(args.counts.At(row, token));
    if (args.prompt_mask.data == nullptr) continue;
    marks[group] = Vector<std::uint8_t, kSize>::Load(args.prompt_mask.At(row, token));
  }
  unsigned seen = 0;
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      seen |= (counts[group][i] | marks[group][i]) != 0 ? 1U << (group * kSize + i) : 0;
    }
  }
  return seen;
}

template <typename T, int kSize>
__global__ void __launch_bounds__(kItemThreads)
    PenalizeCountsKernel(const PenalizeCounts::Args args, const TokenGroups groups,
                         const IndexGuard guard) {
  ForEachPlannedItem(groups.items(), [&](std::int64_t row) {
    const std::int64_t first = groups.Split(row);
    return [&, row, first] {
      const auto penalties = args.PenaltiesOf<T>(row);
      unsigned seen = FindSeen<kSize>(args, row, first, groups.Step());
      const std::int64_t last = penalties.last_token;
      if (last >= 0 && last < args.logits.vocabulary) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const std::int64_t i = last - first - group * groups.Step();
          if (i >= 0 && i < kSize) seen |= 1U << (group * kSize + i);
        }
      } else if (last != sampling::kNone && first == 0) {
        guard.Report(last, args.logits.vocabulary);
      }
      for (; seen != 0; seen &= seen - 1) {
        const int bit = __ffs(static_cast<int>(seen)) - 1;
        args.Apply(penalties, row, first + bit / kSize * groups.Step() + bit % kSize);
      }
    };
  });
}

// For groups that are `is_small`, of which a thread has one.
template <typename T, int kSize>
__global__ void __launch_bounds__(kItemThreads)
    PenalizeFewCountsKernel(const PenalizeCounts::Args args, const TokenGroups groups,
                            const IndexGuard guard) {
  ForEachPlannedItem(groups.items(), [&](std::int64_t row) {
    const std::int64_t first = groups.Split(row);
    const bool has_marks = args.prompt_mask.data != nullptr;
    Prefetch(args.counts.At(row, first));
    Prefetch(args.logits.At<T>(row, first));
    if (has_marks) Prefetch(args.prompt_mask.At(row, first));
    return [&, row, first, has_marks] {
      const auto counts = Vector<std::int32_t, kSize>::Load(args.counts.At(row, first));
      Vector<std::uint8_t, kSize> marks{};
      if (has_marks) marks = marks.Load(args.prompt_mask.At(row, first));
      T logits[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) logits[i] = *args.logits.At<T>(row, first + i);
      const auto penalties = args.PenaltiesOf<T>(row);
      const std::int64_t last = penalties.last_token;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if ((counts[i] | marks[i]) == 0 && first + i != last) continue;
        args.Apply(penalties, row, first + i, {logits[i], counts[i], marks[i] != 0});
      }
      if (first == 0 && last != sampling::kNone) guard.Check(last, args.logits.vocabulary);
    };
  });
}

// Whether each row is whole groups, each of which is one load.
template <typename T>
bool HasWideGroups(const RankedView<T, 2>& view, const sampling::Logits& logits) {
  return reinterpret_cast<std::uintptr_t>(view.data) % (kWideGroup * sizeof(T)) == 0 &&
         view.strides[0] % kWideGroup == 0 && logits.vocabulary % kWideGroup == 0;
}

bool PenalizeGroups(const Context& context, const PenalizeCounts::Args& args) {
  const bool is_wide = args.HasDenseRows() && HasWideGroups(args.counts, args.logits) &&
                       HasWideGroups(args.prompt_mask, args.logits);
  const TokenGroups groups(context, args.logits.rows, args.logits.vocabulary,
                           is_wide ? kWideGroup : 1);
  const auto kernel = sampling::DispatchAnyFloat(args.logits.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (groups.is_small()) {
      return is_wide ? PenalizeFewCountsKernel<T, kWideGroup> : PenalizeFewCountsKernel<T, 1>;
    }
    return is_wide ? PenalizeCountsKernel<T, kWideGroup> : PenalizeCountsKernel<T, 1>;
  });
  Launch(context, kernel, ShapeForItems(groups.items()), args, groups,
         IndexGuard(context, "last_tokens"));
  return true;
}

INFINI_OPS_GPU_KERNEL(PenalizeCounts, PenalizeGroups, Level::kPortable, kCountPenalties);

}  // namespace
}  // namespace infini::ops::gpu
