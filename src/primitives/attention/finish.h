#pragma once

// From the scores of a row to its result: how parts of the row merge, and how it is normalized.
// Every kernel ends its rows here.
//
// A kernel keeps a `SoftmaxState` for each row, and beside it the sums `exp(scores - max) @ v`.
// `Math` gives the back end's `Exp`, `Log` and `Divide` of floats.

#include <cfloat>

#include "core/float_formats.h"
#include "primitives/attention/attention.h"

namespace infini::ops::attention {

// What to subtract from scores before the exponential. `max` is -inf until a key has been seen.
template <typename Real>
INFINI_OPS_HOST_DEVICE Real Pivot(Real max) {
  return max == kNoScore ? Real{} : max;
}

// The softmax of a row over some of its keys.
template <typename Math>
struct alignas(8) SoftmaxState {
  INFINI_OPS_HOST_DEVICE static SoftmaxState Empty() { return {kNoScore, 0.0F}; }

  // Outweighs every other part of a row and makes its sum negative, so that the row ends empty.
  INFINI_OPS_HOST_DEVICE static SoftmaxState OfBadRow() { return {FLT_MAX, -1.0F}; }

  // False for NaN, which must reach the output.
  INFINI_OPS_HOST_DEVICE bool IsEmpty() const { return sum <= 0.0F; }

  INFINI_OPS_HOST_DEVICE float WeightOf(float score) const { return Math::Exp(score - Pivot(max)); }

  // Merges a part of the row whose `max` is no larger. Gives the factor on that part's sums.
  INFINI_OPS_HOST_DEVICE float Add(SoftmaxState part) {
    const float factor = WeightOf(part.max);
    sum += factor * part.sum;
    return factor;
  }

  float max;  // The score whose weight is 1: the largest, or one near it.
  float sum;  // Of the weights.
};

INFINI_OPS_HOST_DEVICE float LogSumExpWithoutKeys(float sink) {
  return sink == kNoScore ? -kNoScore : sink;
}

// A row whose parts have all been merged. Its sink joins only here, and so counts once.
template <typename Math>
class FinishedRow {
 public:
  INFINI_OPS_HOST_DEVICE FinishedRow(SoftmaxState<Math> keys, float sink, float value_scale)
      : total_(keys), sink_(sink), is_empty_(keys.IsEmpty()) {
    if (sink != kNoScore) {
      total_ = {Max(keys.max, sink), 0.0F};
      value_scale *= total_.Add(keys);
      total_.Add({sink, 1.0F});
    }
    factor_ = Math::Divide(value_scale, total_.sum);
  }

  // An empty row is zeros, even if its sums hold NaN.
  INFINI_OPS_HOST_DEVICE bool is_empty() const { return is_empty_; }

  // An element of `out`, or a vector of them, from its sum.
  template <typename Real>
  INFINI_OPS_HOST_DEVICE Real Output(Real sum) const {
    return is_empty_ ? Real{} : sum * factor_;
  }

  INFINI_OPS_HOST_DEVICE float LogSumExp() const {
    return is_empty_ ? LogSumExpWithoutKeys(sink_) : total_.max + Math::Log(total_.sum);
  }

 private:
  SoftmaxState<Math> total_;
  float sink_;
  bool is_empty_;
  float factor_;
};

}  // namespace infini::ops::attention
