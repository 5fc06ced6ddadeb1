#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input * (1 + erf(input / sqrt(2))) / 2` if `approximate` is `"none"`. With `"tanh"`,
/// `tanh(sqrt(2 / pi) * (input + 0.044715 * input^3))` stands in for the `erf`.
///
/// `input` and `out` have one shape and one dtype: fp16, bf16, fp32 or fp64. `out` may be exactly
/// `input`.
///
/// Matches `torch.nn.functional.gelu`.
struct Gelu : Operator<Gelu> {
  static constexpr std::string_view kSchemas[] = {
      "gelu(Tensor(a) input, str approximate, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    std::string_view approximate;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
