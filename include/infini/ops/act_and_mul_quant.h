#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `act_and_mul` and then `scaled_quant`, with the same bits as those two calls.
///
/// `input` is `[..., 2 * d]`, and `out` is `[..., d]` in fp8 or int8. A dynamic scale is for each
/// token or each group, never for several rows.
///
/// Matches vLLM's `silu_and_mul_per_block_quant`.
struct ActAndMulQuant : Operator<ActAndMulQuant> {
  static constexpr std::string_view kSchemas[] = {
      "act_and_mul_quant(Tensor input, Tensor? scale, Tensor? scale_ub, str activation, "
      "float[] activation_params=[], bool use_ue8m0=False, Tensor(a!) out, Tensor(b!)? scale_out)"
      " -> ()"};

  struct Args {
    Tensor input;
    std::optional<Tensor> scale;
    std::optional<Tensor> scale_ub;
    std::string_view activation;
    Span<Scalar> activation_params;
    bool use_ue8m0;
    Tensor out;
    std::optional<Tensor> scale_out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
