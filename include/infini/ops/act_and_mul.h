#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = activation(g) * u`, where `g = input[..., :d]` and `u = input[..., d:]`.
///
/// `input` is `[..., 2 * d]` and `out` is `[..., d]`, both fp16, both bf16 or both fp32.
/// `activation` is one of these, and parameters that are left out take their defaults:
///
/// - `"silu"`, `"gelu"` or `"gelu_tanh"`, which have no parameters.
/// - `"silu_clamp"`, with `limit, alpha = 1, beta = 0`: for `c = min(g, limit)`, the result is
///   `c * sigmoid(alpha * c) * (clamp(u, -limit, limit) + beta)`. NaN passes through the clamps.
/// - `"swigluoai"`, with `limit = 7, alpha = 1.702, beta = 1`: the same, but `g = input[..., 0::2]`
///   and `u = input[..., 1::2]`.
///
/// Matches vLLM's `silu_and_mul`, `gelu_and_mul`, `gelu_tanh_and_mul`, `silu_and_mul_with_clamp`
/// and `swigluoai_and_mul`.
struct ActAndMul : Operator<ActAndMul> {
  static constexpr std::string_view kSchemas[] = {
      "act_and_mul(Tensor input, str activation, float[] activation_params=[], Tensor(a!) out)"
      " -> ()"};

  struct Args {
    Tensor input;
    std::string_view activation;
    Span<Scalar> activation_params;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
