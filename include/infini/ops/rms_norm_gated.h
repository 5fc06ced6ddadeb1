#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = rms_norm(input, weight, eps) * activation(gate)`, rounded once.
///
/// `input`, `gate` and `out` are `[..., D]` in one of fp16, bf16 and fp32, and `out` may be exactly
/// `input` or `gate`. `weight` is as in `rms_norm`. `activation` is `"silu"` or `"sigmoid"`.
///
/// Matches vLLM's `RMSNormGated` with `norm_before_gate`.
struct RmsNormGated : Operator<RmsNormGated> {
  static constexpr std::string_view kSchemas[] = {
      "rms_norm_gated(Tensor(a) input, Tensor(a) gate, Tensor? weight, float eps, "
      "str activation=\"silu\", Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor gate;
    std::optional<Tensor> weight;
    double eps;
    std::string_view activation;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
