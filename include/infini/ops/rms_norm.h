#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input / sqrt(mean(input^2) + eps) * (weight + weight_bias)`, over the last dimension.
///
/// `input` and `out` are `[..., D]`, both fp16, both bf16 or both fp32, and `out` may be exactly
/// `input`. `weight` is `[D]` in any float dtype, and `weight_bias` is added to it in fp32. Without
/// `weight` the factor is 1. A row's result does not depend on the other rows.
///
/// Matches `torch.nn.functional.rms_norm` and vLLM's `rms_norm`, or with a `weight_bias` of 1
/// its `GemmaRMSNorm`.
struct RmsNorm : Operator<RmsNorm> {
  static constexpr std::string_view kSchemas[] = {
      "rms_norm(Tensor(a) input, Tensor? weight, float eps=1e-6, float weight_bias=0.0, "
      "Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    std::optional<Tensor> weight;
    double eps;
    double weight_bias;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
