#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input / sqrt(mean(input^2) + eps) * weight`, over the last dimension.
///
/// `input` and `out` are `[..., D]` and `weight` is `[D]`, all fp16, all bf16 or all fp32. `out`
/// may be exactly `input`. A row's result does not depend on the other rows.
///
/// Matches `torch.nn.functional.rms_norm` and vLLM's `rms_norm`.
struct RmsNorm : Operator<RmsNorm> {
  static constexpr std::string_view kSchemas[] = {
      "rms_norm(Tensor(a) input, Tensor weight, float eps=1e-6, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor weight;
    double eps;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
