#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Makes the tokens that a sequence already has less likely, in place.
///
/// Where `prompt_mask` or `output_mask` is set, a positive logit is divided by its row's penalty,
/// and any other is multiplied by it. `logits` is `[B, V]` in fp16, bf16 or fp32, the masks are
/// bool `[B, V]`, and `repetition_penalties` is `[B]` in any of those three dtypes.
///
/// With `last_tokens` `[B]`, each row's token is first set in `output_mask`, so that a decode step
/// in a CUDA graph keeps its own mask. On a GPU, a token out of range sets nothing and is reported
/// by `check_errors`.
///
/// Matches vLLM's `apply_repetition_penalties`.
struct ApplyRepetitionPenalties : Operator<ApplyRepetitionPenalties> {
  static constexpr std::string_view kSchemas[] = {
      "apply_repetition_penalties(Tensor(a!) logits, Tensor prompt_mask, Tensor output_mask, "
      "Tensor repetition_penalties) -> ()",
      "apply_repetition_penalties.recording(Tensor(a!) logits, Tensor prompt_mask, Tensor(b!) "
      "output_mask, Tensor repetition_penalties, Tensor last_tokens) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
