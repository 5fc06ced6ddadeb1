#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `relu`, under the name that InfiniLM calls.
struct ReluInfinilm : Operator<ReluInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "relu_infinilm(Tensor(a) input, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
