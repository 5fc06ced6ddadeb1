#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `gelu` with `approximate` set to `"tanh"`, under the name that InfiniLM calls.
struct GelutanhInfinilm : Operator<GelutanhInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "gelutanh_infinilm(Tensor(a) input, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
