#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = silu_and_mul(linear(input, weight, bias))`: the first half of a gated MLP.
///
/// `input` is `[..., K]` and `out` is `[..., N]`. `weight` is `[2 * N, K]`, the gate's rows and
/// then the up projection's, and `bias` is `[2 * N]`. All are fp16, all bf16 or all fp32. The
/// product is rounded to the dtype before the activation, as it is between the two operators. `out`
/// may overlap no input.
///
/// On a GPU, a call that no fused kernel accepts takes scratch memory for the product.
///
/// Matches `torch.nn.functional.linear` followed by vLLM's `silu_and_mul`.
struct LinearSiluAndMul : Operator<LinearSiluAndMul> {
  static constexpr std::string_view kSchemas[] = {
      "linear_silu_and_mul(Tensor input, Tensor weight, Tensor? bias=None, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor weight;
    std::optional<Tensor> bias;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
