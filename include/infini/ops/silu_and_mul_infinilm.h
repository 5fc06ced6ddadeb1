#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `silu_and_mul`, under the name that InfiniLM calls.
struct SiluAndMulInfinilm : Operator<SiluAndMulInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "silu_and_mul_infinilm(Tensor input, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
