#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Routes each token to the `K` experts with the largest `softmax(gating_output)`.
///
/// `gating_output` is `[T, E]`, with `E` at most 4096. The outputs are `[T, K]`, best first and the
/// lower id first on ties. `bias` `[E]` is added to the scores for the choice only. `topk_weights`
/// is fp32, divided by its row's sum if `renormalize` is set. `topk_indices` is int32, uint32 or
/// int64, and -1 where `is_padding` (bool `[T]`) is set. `token_expert_indices[t, j] = j * T + t`.
///
/// Matches vLLM's `topk_softmax`.
struct TopkSoftmax : Operator<TopkSoftmax> {
  static constexpr std::string_view kSchemas[] = {
      "topk_softmax(Tensor gating_output, Tensor? bias, Tensor? is_padding, bool renormalize, "
      "Tensor(a!) topk_weights, Tensor(b!) topk_indices, Tensor(c!) token_expert_indices) -> ()"};

  struct Args {
    Tensor gating_output;
    std::optional<Tensor> bias;
    std::optional<Tensor> is_padding;
    bool renormalize;
    Tensor topk_weights;
    Tensor topk_indices;
    Tensor token_expert_indices;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
