#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `residual_out = input + residual` and `out = rms_norm(residual_out, weight, eps)`.
///
/// `weight` is `[D]` and the others are `[..., D]`. Each output may be exactly `input` or
/// `residual`. An `eps` of `None` is 1e-6.
///
/// \deprecated Use `fused_add_rms_norm`, which does the same in place. This operator will keep
/// working.
struct AddRmsNorm : Operator<AddRmsNorm> {
  static constexpr std::string_view kSchemas[] = {
      "add_rms_norm(Tensor(a|b) input, Tensor(a|b) residual, Tensor weight, float? eps=1e-6, "
      "Tensor(a!) out, Tensor(b!) residual_out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
