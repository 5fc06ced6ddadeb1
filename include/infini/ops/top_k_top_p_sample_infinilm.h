#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Draws one token from each row of `logits`, after min-p, top-k and then top-p filtering.
///
/// `logits` is `[B, V]` in any float dtype and stays unchanged; `out` is int32 or int64 `[B]`.
/// Integer `k` and float `p` are `[1]` or `[B]`, on the logits' device or on the CPU, where they
/// are read during the call. Tokens are ordered by descending logit, the lower id first on ties.
/// Top-k keeps the first `k` (off for `None`, `k <= 0` or `k >= V`). Top-p keeps the shortest
/// prefix of those whose renormalized mass reaches `p`, and at least one token (off for `None` or
/// `p >= 1`).
///
/// The random bits are one block of Philox4x32-10, with key `seed` and counter `(offset, row)`, so
/// the same call gives the same tokens, and a row's token does not depend on the other rows.
/// Probabilities are resolved to `2^-31` of the row's largest. A row that has no softmax, because
/// it holds NaN or +inf or only -inf, gives its first largest number, or 0.
///
/// The second form is for CUDA graphs: `temperature` and int64 `seed` and `offset` are `[1]` or
/// `[B]` tensors that are read on the device and never advanced. Logits are divided by
/// `temperature`, and 0 is greedy. With a seed for each row, `row` is 0 in the counter.
///
/// The third adds `min_p`, a float tensor like `temperature`. It first drops the tokens that, after
/// the temperature, are less likely than `min_p` times the likeliest. It is off for `None` or
/// `min_p <= 0`, and from 1 on it keeps the largest logits.
///
/// Filters in the order of vLLM's sampler, with a random stream of its own.
struct TopKTopPSampleInfinilm : Operator<TopKTopPSampleInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "top_k_top_p_sample_infinilm(Tensor logits, Tensor? k, Tensor? p, int seed, int offset, "
      "Tensor(a!) out) -> ()",
      "top_k_top_p_sample_infinilm.tensors(Tensor logits, Tensor? k, Tensor? p, Tensor? "
      "temperature, Tensor seed, Tensor offset, Tensor(a!) out) -> ()",
      "top_k_top_p_sample_infinilm.min_p(Tensor logits, Tensor? k, Tensor? p, Tensor? min_p, "
      "Tensor? temperature, Tensor seed, Tensor offset, Tensor(a!) out) -> ()",
  };
  static constexpr std::string_view kHostParameters[] = {"k", "p"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
