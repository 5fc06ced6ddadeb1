// A thread owns whole rows, each one head of one token. It weighs a batch of them before it merges
// any, so that the exponentials overlap.

#include "primitives/attention/merge.h"

#include <algorithm>
#include <type_traits>

#include "cpu/attention/softmax_state.h"
#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

// Merges the whole pairs of vectors of a contiguous row, and gives their number of elements.
template <typename T>
int64_t MergePairs(attention::MergeWeights weights, const T* prefix, const T* suffix, T* out,
                   int64_t width) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    Vector first[2], second[2];
    LoadPair(prefix + i, first);
    LoadPair(suffix + i, second);
    const Vector merged[] = {weights.Output(first[0], second[0]),
                             weights.Output(first[1], second[1])};
    if constexpr (std::is_same_v<T, BFloat16>) {
      const BitVector words = NarrowPair(merged[0], merged[1]);
      __builtin_memcpy(static_cast<void*>(out + i), &words, sizeof(words));
    } else {
      Store(out + i, merged[0]);
      Store(out + i + kLanes, merged[1]);
    }
  }
  return i;
}

template <typename T>
void MergeRange(const MergeAttnStates::Args& args, int64_t begin, int64_t end) {
  constexpr int64_t kBatchRows = 16;
  const attention::LogSumExps lse(args);
  const RankedView<const T, 3> prefix(args.prefix_output), suffix(args.suffix_output);
  const RankedView<T, 3> out(args.out);
  const int64_t heads = Dim(args.out, 1), width = Dim(args.out, 2);
  const bool is_dense = prefix.strides[2] == 1 && suffix.strides[2] == 1 && out.strides[2] == 1;
  while (begin < end) {
    const int64_t token = begin / heads, first_head = begin % heads;
    const int64_t rows = std::min({kBatchRows, heads - first_head, end - begin});
    attention::MergeWeights weights[kBatchRows];
    for (int64_t row = 0; row < rows; ++row) {
      weights[row] = lse.Merge<AttentionMath>(token, first_head + row);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t head = first_head + row;
      const attention::MergeWeights own = weights[row];
      const int64_t done = is_dense ? MergePairs(own, prefix.At(token, head),
                                                 suffix.At(token, head), out.At(token, head), width)
                                    : 0;
      ForEachVector(width - done, [&](int64_t offset, int count) {
        const int64_t i = done + offset;
        const Vector first = LoadStrided(prefix.At(token, head, i), prefix.strides[2], count);
        const Vector second = LoadStrided(suffix.At(token, head, i), suffix.strides[2], count);
        StoreStrided(out.At(token, head, i), out.strides[2], own.Output(first, second), count);
      });
    }
    begin += rows;
  }
}

bool MergeEachRow(const Context& /*context*/, const MergeAttnStates::Args& args) {
  const auto merge =
      DispatchFloat(args.out.dtype(), [](auto zero) { return MergeRange<decltype(zero)>; });
  ParallelForBalanced(Dim(args.out, 0) * Dim(args.out, 1), GrainFor(2 * Dim(args.out, 2) + 64),
                      [&](int64_t begin, int64_t end) { merge(args, begin, end); });
  return true;
}

INFINI_OPS_CPU_KERNEL(MergeAttnStates, MergeEachRow, kFloats);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
