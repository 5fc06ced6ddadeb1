#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input * (1 / s)` in fp8 (e4m3) or int8, with a given or a computed fp32 scale `s`.
///
/// `input` is `[..., K]` in fp16, bf16 or fp32, and `out` has its shape. Values are rounded to
/// nearest even and saturated; NaN stays NaN, or becomes 0 in int8.
///
/// Exactly one of `scale` (static) and `scale_out` (dynamic) is given. Its shape says which values
/// share a scale: one element for the tensor, `[..., 1]` for each token, or `[..., ceil(K / 128)]`
/// for each 128 values of a row. Any strides work.
///
/// A dynamic scale is `max(min(amax, scale_ub), 1e-10) / Q`, where `amax` is the largest finite
/// magnitude among its values, `scale_ub` is one fp32, and `Q` is 448 for fp8 and 127 for int8.
/// `use_ue8m0` raises it to a power of two. Neither option changes a static scale.
///
/// Matches vLLM's `scaled_fp8_quant`, `per_token_group_quant_fp8` and symmetric
/// `scaled_int8_quant`, except that vLLM's per-token fp8 scales have a higher floor.
struct ScaledQuant : Operator<ScaledQuant> {
  static constexpr std::string_view kSchemas[] = {
      "scaled_quant(Tensor input, Tensor? scale, Tensor? scale_ub, bool use_ue8m0=False, "
      "Tensor(a!) out, Tensor(b!)? scale_out) -> ()"};

  struct Args {
    Tensor input;
    std::optional<Tensor> scale;
    std::optional<Tensor> scale_ub;
    bool use_ue8m0;
    Tensor out;
    std::optional<Tensor> scale_out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
