#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Routes each token to `topk` experts within its `topk_group` best groups.
///
/// `scores` is `[T, E]`, with `E` at most 4096, in `num_expert_group` equal groups of neighbours.
/// `scoring_func` 0 takes the scores as given, and 1 their sigmoid. `bias` `[E]` is added for the
/// choice only; a group counts as the sum of its two best biased scores. An expert whose input is
/// not finite comes last in its group, and has weight 0 if it is needed to fill `topk`. The outputs
/// are `[T, topk]`, best first and the lower id first on ties. `topk_values` is fp32, divided by
/// its row's sum if `renormalize` is set, and then multiplied by `routed_scaling_factor`.
///
/// Matches vLLM's `grouped_topk`.
struct GroupedTopk : Operator<GroupedTopk> {
  static constexpr std::string_view kSchemas[] = {
      "grouped_topk(Tensor scores, Tensor bias, int num_expert_group, int topk_group, int topk, "
      "bool renormalize, float routed_scaling_factor, int scoring_func, Tensor(a!) topk_values, "
      "Tensor(b!) topk_indices) -> ()"};

  struct Args {
    Tensor scores;
    Tensor bias;
    std::int64_t num_expert_group;
    std::int64_t topk_group;
    std::int64_t topk;
    bool renormalize;
    double routed_scaling_factor;
    std::int64_t scoring_func;
    Tensor topk_values;
    Tensor topk_indices;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
