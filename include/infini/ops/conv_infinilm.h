#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `conv1d`, `conv2d` or `conv3d`, by the rank of `weight`, with `padding` before `stride` as
/// InfiniLM has it.
struct ConvInfinilm : Operator<ConvInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "conv_infinilm(Tensor input, Tensor weight, Tensor? bias=None, int[1] padding=0, "
      "int[1] stride=1, int[1] dilation=1, int groups=1, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
