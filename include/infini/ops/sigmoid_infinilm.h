#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `sigmoid`, under the name that InfiniLM calls.
struct SigmoidInfinilm : Operator<SigmoidInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "sigmoid_infinilm(Tensor(a) input, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
