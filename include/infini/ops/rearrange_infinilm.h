#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `copy` within one device, under the name that InfiniLM calls.
struct RearrangeInfinilm : Operator<RearrangeInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "rearrange_infinilm(Tensor(a) input, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
