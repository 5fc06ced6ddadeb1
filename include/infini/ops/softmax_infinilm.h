#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The same as `softmax`: `out = exp(input) / sum(exp(input))`, along `dim`.
struct SoftmaxInfinilm : Operator<SoftmaxInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "softmax_infinilm(Tensor(a) input, int dim, ScalarType? dtype, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
