#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Joins attention over two parts of the keys into attention over both.
///
/// The outputs are `[T, H, Dv]` in fp16, bf16 or fp32, and the log-sum-exps fp32 `[H, T]`, as
/// `flash_attn_varlen_func` gives them. `out_lse = log(exp(prefix_lse) + exp(suffix_lse))`, without
/// overflow, and `out` is the sum of each part's `output * exp(lse - out_lse)`.
///
/// An `lse` of either infinity marks an empty part, whose output may hold anything. Two empty parts
/// give zeros and +inf, where vLLM's `merge_attn_states` gives -inf. Each result may be exactly one
/// of its inputs.
struct MergeAttnStates : Operator<MergeAttnStates> {
  static constexpr std::string_view kSchemas[] = {
      "merge_attn_states(Tensor(a) prefix_output, Tensor(b) prefix_lse, Tensor(a) suffix_output, "
      "Tensor(b) suffix_lse, Tensor(a!) out, Tensor(b!)? out_lse) -> ()"};

  struct Args {
    Tensor prefix_output, prefix_lse;
    Tensor suffix_output, suffix_lse;
    Tensor out;
    std::optional<Tensor> out_lse;
  };

  static void Check(const Args& args);
};

}  // namespace infini::ops
