#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `rms_norm` and then `scaled_quant`, with the same bits as those two calls.
///
/// With a `residual`, `input` is first added to it in place and the sum is normalized, as in
/// `fused_add_rms_norm`; `input` stays unchanged. `out` has the shape of `input`, in fp8 or int8. A
/// dynamic scale is for each token or each group, never for several rows.
///
/// Matches vLLM's `rms_norm_dynamic_per_token_quant` and `rms_norm_per_block_quant`.
struct RmsNormQuant : Operator<RmsNormQuant> {
  static constexpr std::string_view kSchemas[] = {
      "rms_norm_quant(Tensor input, Tensor(a!)? residual, Tensor? weight, Tensor? scale, "
      "Tensor? scale_ub, float eps, float weight_bias=0.0, bool use_ue8m0=False, Tensor(b!) out, "
      "Tensor(c!)? scale_out) -> ()"};

  struct Args {
    Tensor input;
    std::optional<Tensor> residual;
    std::optional<Tensor> weight;
    std::optional<Tensor> scale;
    std::optional<Tensor> scale_ub;
    double eps;
    double weight_bias;
    bool use_ue8m0;
    Tensor out;
    std::optional<Tensor> scale_out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
