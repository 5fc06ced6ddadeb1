#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// In place: `residual = input + residual`, then `input = rms_norm(residual, weight, epsilon)`.
///
/// `input` and `residual` are `[..., D]` and must not overlap; `weight` and `weight_bias` are as
/// in `rms_norm`. The sum is rounded to the dtype before it is normalized.
///
/// Matches vLLM's `fused_add_rms_norm`.
struct FusedAddRmsNorm : Operator<FusedAddRmsNorm> {
  static constexpr std::string_view kSchemas[] = {
      "fused_add_rms_norm(Tensor(a!) input, Tensor(b!) residual, Tensor? weight, float epsilon, "
      "float weight_bias=0.0) -> ()"};

  struct Args {
    Tensor input;
    Tensor residual;
    std::optional<Tensor> weight;
    double epsilon;
    double weight_bias;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
