#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `gelu`, under the name that InfiniLM calls.
struct GeluInfinilm : Operator<GeluInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "gelu_infinilm(Tensor(a) input, str approximate, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
