#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = (input - mean) / sqrt(variance + eps) * weight + bias`, over the last dimension.
///
/// `input` and `out` are `[..., D]`, both fp16, both bf16 or both fp32, and `out` may be exactly
/// `input`. `weight` and `bias` are `[D]`, each in any float dtype, and count as 1 and 0 if `None`.
/// `variance` is the mean of `(input - mean)^2`. A mean that is large beside the spread costs no
/// accuracy, and a row's result does not depend on the other rows.
///
/// Matches `torch.nn.functional.layer_norm`.
struct LayerNorm : Operator<LayerNorm> {
  static constexpr std::string_view kSchemas[] = {
      "layer_norm(Tensor(a) input, Tensor? weight, Tensor? bias, float eps=1e-5, Tensor(a!) out)"
      " -> ()"};

  struct Args {
    Tensor input;
    std::optional<Tensor> weight;
    std::optional<Tensor> bias;
    double eps;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
