#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `output[t] = sum(input[t, k] for k)`: `[T, K, D]` to `[T, D]`, summed in fp32.
///
/// With `topk_ids` `[T, K]`, a term is left out, and never read, if its id is negative or
/// `expert_map` maps it to a negative.
///
/// Matches vLLM's `moe_sum`.
struct MoeSum : Operator<MoeSum> {
  static constexpr std::string_view kSchemas[] = {
      "moe_sum(Tensor input, Tensor? topk_ids, Tensor? expert_map, Tensor(a!) output) -> ()",
      "moe_sum.all(Tensor input, Tensor(a!) output) -> ()",
  };

  struct Args {
    Tensor input;
    std::optional<Tensor> topk_ids;
    std::optional<Tensor> expert_map;
    Tensor output;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
