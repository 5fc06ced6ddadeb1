#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The `n` largest values of `log_softmax(logits)` in each row, and those of chosen tokens.
///
/// `logits` is `[B, V]` in any float dtype. fp32 `values` and int32 or int64 `indices` are
/// `[B, n]`, with `0 <= n <= min(V, 1024)`, by descending logit and the lower id first on ties.
/// fp64 logits are compared as fp32 distances from the largest.
///
/// For `token_ids` `[B]`, fp32 `token_logprobs` `[B]` gets each token's log-probability, and
/// integer `ranks` `[B]` the number of logits that are at least its own, so the likeliest has
/// rank 1. On a GPU, an id out of range gives 0 in both and is reported by `check_errors`.
///
/// A row that has no softmax, because it holds NaN or +inf or only -inf, gives NaN and the ids 0 to
/// `n - 1`.
///
/// Matches the log-probabilities and ranks of vLLM's sampler.
struct TopLogprobs : Operator<TopLogprobs> {
  static constexpr std::string_view kSchemas[] = {
      "top_logprobs(Tensor logits, Tensor? token_ids, Tensor(a!) values, Tensor(b!) indices, "
      "Tensor(c!)? token_logprobs, Tensor(d!)? ranks) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
