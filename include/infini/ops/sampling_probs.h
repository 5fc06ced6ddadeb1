#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The distribution that `top_k_top_p_sample_infinilm` draws from, with the same settings.
///
/// `logits` is `[B, V]` in any float dtype, and `out` is fp32 `[B, V]`. `k`, `p`, `min_p` and
/// `temperature` are the sampler's, each `None` or a `[1]` or `[B]` tensor on the logits' device.
/// A dropped token gets exactly 0. As in the sampler, probabilities are resolved to `2^-31` of the
/// row's largest, and a row that is greedy or has no softmax is 1 at a single token.
///
/// Does the work of FlashInfer's `softmax`, `top_k_renorm_probs` and `top_p_renorm_probs`.
struct SamplingProbs : Operator<SamplingProbs> {
  static constexpr std::string_view kSchemas[] = {
      "sampling_probs(Tensor logits, Tensor? k, Tensor? p, Tensor? min_p, Tensor? temperature, "
      "Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
