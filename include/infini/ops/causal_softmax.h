#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The softmax of attention scores `[..., Q, K]` under a causal mask.
///
/// \deprecated Use `causal_softmax_infinilm`. This name will keep working.
struct CausalSoftmax : Operator<CausalSoftmax> {
  static constexpr std::string_view kSchemas[] = {
      "causal_softmax(Tensor(a) input, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
