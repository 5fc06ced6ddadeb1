#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// As `topk_softmax`, with scores `sigmoid(gating_output)`, where NaN scores 0.
///
/// The weights are finally multiplied by `routed_scaling_factor`.
///
/// Matches vLLM's `topk_sigmoid`.
struct TopkSigmoid : Operator<TopkSigmoid> {
  static constexpr std::string_view kSchemas[] = {
      "topk_sigmoid(Tensor gating_output, Tensor? e_score_correction_bias, Tensor? is_padding, "
      "bool renormalize, float routed_scaling_factor, Tensor(a!) topk_weights, Tensor(b!) "
      "topk_ids, Tensor(c!) token_expert_indices) -> ()"};

  struct Args {
    Tensor gating_output;
    std::optional<Tensor> e_score_correction_bias;
    std::optional<Tensor> is_padding;
    bool renormalize;
    double routed_scaling_factor;
    Tensor topk_weights;
    Tensor topk_ids;
    Tensor token_expert_indices;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
