#pragma once

#include <utility>

#include "infini/ops/operator.h"

namespace infini::ops {

/// Applies the repetition, frequency and presence penalties to `logits`, in place.
///
/// `logits` is `[B, V]` in any float dtype. Bool `prompt_mask` `[B, V]` marks the prompt's tokens,
/// and int32 `output_counts` `[B, V]` says how often the answer has each. With count `n`, a logit
/// is first penalized as by `apply_repetition_penalties` if it is marked or `n > 0`, then lowered
/// by `frequency * n + presence * (n > 0)`, and rounded once. Each penalty is a float tensor of
/// shape `[1]` or `[B]`, or `None` for no penalty. The other logits are neither read nor written.
///
/// With `last_tokens` `[B]`, each row's token is first counted in `output_counts`, so that a decode
/// step in a CUDA graph keeps its own counts; -1 counts nothing. On a GPU, a token out of range
/// counts nothing and is reported by `check_errors`.
///
/// Matches vLLM's `apply_penalties`, with masks and counts in place of its lists of tokens.
struct ApplyPenalties : Operator<ApplyPenalties> {
  static constexpr std::string_view kSchemas[] = {
      "apply_penalties(Tensor(a!) logits, Tensor? prompt_mask, Tensor(b!) output_counts, Tensor? "
      "repetition, Tensor? frequency, Tensor? presence, Tensor? last_tokens) -> ()"};
  static constexpr std::pair<std::string_view, std::string_view> kWrittenOnlyWith[] = {
      {"output_counts", "last_tokens"}};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
