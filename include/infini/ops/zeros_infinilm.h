#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `fill` with 0, under the name that InfiniLM calls.
struct ZerosInfinilm : Operator<ZerosInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "zeros_infinilm(Tensor(a) input, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
