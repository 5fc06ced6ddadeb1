#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `top_k_top_p_sample_infinilm` with a fresh seed for each call.
///
/// \deprecated Use `top_k_top_p_sample_infinilm`. It is not a drop-in replacement: it takes a
/// `seed` and an `offset`, which you must advance between calls. This name will keep working.
struct TopKTopPSampler : Operator<TopKTopPSampler> {
  static constexpr std::string_view kSchemas[] = {
      "top_k_top_p_sampler(Tensor logits, Tensor? k, Tensor? p, Tensor(a!) out) -> ()"};
  static constexpr std::string_view kHostParameters[] = {"k", "p"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
