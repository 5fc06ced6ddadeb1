#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Draws tokens as `top_k_top_p_sample_infinilm` does, with FlashInfer's options.
///
/// Output `b` draws from row `indices[b]` of `logits`, and `out` then has the shape of
/// `indices`. `top_k` and `top_p` hold one value, or one for each output. With `filter_apply_order`
/// `"top_k_first"`, top-p applies to what top-k keeps; with `"joint"`, to the whole distribution.
/// Without a `seed` each call takes a fresh one, which a CUDA graph then repeats; `offset` defaults
/// to 0. `deterministic` and `check_nan` change nothing: the result is always repeatable and in
/// range.
///
/// Matches `flashinfer.sampling.top_k_top_p_sampling_from_logits`.
struct TopKTopPSamplingFromLogits : Operator<TopKTopPSamplingFromLogits> {
  static constexpr std::string_view kSchemas[] = {
      "top_k_top_p_sampling_from_logits(Tensor logits, Tensor top_k, Tensor top_p, Tensor? "
      "indices, str filter_apply_order, bool deterministic, bool check_nan, int? seed, int? "
      "offset, Tensor(a!) out) -> ()"};
  static constexpr std::string_view kHostParameters[] = {"top_k", "top_p"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
