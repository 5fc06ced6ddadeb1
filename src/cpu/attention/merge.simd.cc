// A thread owns whole rows, each one head of one token. It weighs a batch of them before it merges
// any, so that the exponentials overlap.

#include "primitives/attention/merge.h"

#include <algorithm>

#include "cpu/attention/softmax_state.h"
#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

template <typename T>
void MergeRange(const MergeAttnStates::Args& args, int64_t begin, int64_t end) {
  constexpr int64_t kBatchRows = 16;
  const attention::LogSumExps lse(args);
  const RankedView<const T, 3> prefix(args.prefix_output), suffix(args.suffix_output);
  const RankedView<T, 3> out(args.out);
  const int64_t heads = Dim(args.out, 1), width = Dim(args.out, 2);
  while (begin < end) {
    const int64_t token = begin / heads, first_head = begin % heads;
    const int64_t rows = std::min({kBatchRows, heads - first_head, end - begin});
    attention::MergeWeights weights[kBatchRows];
    for (int64_t row = 0; row < rows; ++row) {
      weights[row] = lse.Merge<AttentionMath>(token, first_head + row);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t head = first_head + row;
      ForEachVector(width, [&, own = weights[row]](int64_t i, int count) {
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
