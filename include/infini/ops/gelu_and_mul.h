#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = gelu(input[..., :d], approximate) * input[..., d:]`.
///
/// This is `act_and_mul` with `"gelu"` if `approximate` is `"none"`, and with `"gelu_tanh"` if it
/// is `"tanh"`.
///
/// Matches vLLM's `gelu_and_mul` and `gelu_tanh_and_mul`.
struct GeluAndMul : Operator<GeluAndMul> {
  static constexpr std::string_view kSchemas[] = {
      "gelu_and_mul(Tensor input, str approximate=\"none\", Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    std::string_view approximate;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
