#pragma once

// What the kernels of `merge_attn_states` share: a row's weights, and its elements.

#include <cstdint>

#include "core/ranked_view.h"
#include "infini/ops/merge_attn_states.h"
#include "primitives/attention/finish.h"

namespace infini::ops {
namespace attention {

// The factors on the two parts of a row. That of an empty part is `kEmpty`.
struct MergeWeights {
  static constexpr float kEmpty = -1.0F;

  // An element of `out`, or a vector of them. An empty part may hold NaN.
  template <typename Real>
  INFINI_OPS_HOST_DEVICE Real Output(Real of_prefix, Real of_suffix) const {
    if (prefix == kEmpty) return suffix == kEmpty ? Real{} : of_suffix * suffix;
    return suffix == kEmpty ? of_prefix * prefix : of_prefix * prefix + of_suffix * suffix;
  }

  float prefix;
  float suffix;
};

// The log-sum-exps of a call, `[head, token]`.
struct LogSumExps {
  explicit LogSumExps(const MergeAttnStates::Args& args)
      : prefix(args.prefix_lse), suffix(args.suffix_lse) {
    if (args.out_lse) out = RankedView<float, 2>(*args.out_lse);
  }

  // Call it once for each row, since the result may overwrite an input.
  template <typename Math>
  INFINI_OPS_HOST_DEVICE MergeWeights Merge(int64_t token, int64_t head) const {
    const auto score_of = [](float lse) { return lse == -kNoScore ? kNoScore : lse; };
    const float first = score_of(*prefix.At(head, token));
    const float second = score_of(*suffix.At(head, token));
    SoftmaxState<Math> total{Max(first, second), 0.0F};
    const float first_weight = total.Add({first, 1.0F});
    const float second_weight = total.Add({second, 1.0F});
    if (out.data != nullptr) {
      *out.At(head, token) = FinishedRow<Math>(total, kNoScore, 1.0F).LogSumExp();
    }
    return {first == kNoScore ? MergeWeights::kEmpty : first_weight / total.sum,
            second == kNoScore ? MergeWeights::kEmpty : second_weight / total.sum};
  }

  RankedView<const float, 2> prefix, suffix;
  RankedView<float, 2> out;  // Optional.
};

}  // namespace attention

inline Features FeaturesOf(const MergeAttnStates::Args& args) { return Features(args.out.dtype()); }

}  // namespace infini::ops
