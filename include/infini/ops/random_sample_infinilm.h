#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Picks one token of `logits` `[V]` with the caller's own random number, in `[0, 1]`.
///
/// With `c` the running sum of `softmax(logits / temperature)` in the order of
/// `top_k_top_p_sample_infinilm`, `out` (one int32 or int64) is the first token with
/// `c >= random_val * min(c[topk - 1], topp)`. It is the best token if any of the floats is 0.
/// A `topk` outside `[1, V]` counts as `V`.
struct RandomSampleInfinilm : Operator<RandomSampleInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "random_sample_infinilm(Tensor logits, float random_val, float topp, int topk, float "
      "temperature, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
