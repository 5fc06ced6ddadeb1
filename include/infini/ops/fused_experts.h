#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// A mixture-of-experts layer: `out[t]` is the sum over `j` of `topk_weights[t, j]` times
/// `w2[e] @ act_and_mul(w1[e] @ hidden_states[t] + w1_bias[e]) + w2_bias[e]`.
///
/// `hidden_states` and `out` are `[T, D]`, both fp16, bf16 or fp32, and may be the same tensor.
/// `w1` is `[E, 2 * I, D]` and `w2` is `[E, D, I]`. The biases are `[E, 2 * I]` and `[E, D]`, in
/// that dtype or fp32. `topk_weights` is fp32 and `topk_ids` int32, uint32 or int64, both
/// `[T, top_k]`. The sum is taken in fp32 in the order of `j`; each product and the activation may
/// be rounded to the dtype.
///
/// `e` is `topk_ids[t, j]`, or `expert_map` of it. A negative id, before or after the map, adds
/// nothing, and one that is too large is a bad index. Experts that no token chose are not read.
///
/// Each weight has the dtype, or is packed in its format as for `quantized_linear`, or is fp8
/// (e4m3fn) with an fp32 scale `[E, 1 or rows or ceil(rows / 128), 1 or ceil(columns / 128)]`. The
/// input of an fp8 product goes through a dynamic `scaled_quant`: by groups if the scale has
/// several columns, else by token.
///
/// Matches vLLM's `fused_experts`.
struct FusedExperts : Operator<FusedExperts> {
  static constexpr std::string_view kSchemas[] = {
      "fused_experts(Tensor(a) hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, "
      "Tensor topk_ids, Tensor? expert_map=None, Tensor? w1_bias=None, Tensor? w2_bias=None, "
      "Tensor? w1_scale=None, Tensor? w2_scale=None, str activation=\"silu\", "
      "float[] activation_params=[], str w1_format=\"\", str w2_format=\"\", "
      "bool quantize_input=False, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor hidden_states;
    Tensor w1;
    Tensor w2;
    Tensor topk_weights;
    Tensor topk_ids;
    std::optional<Tensor> expert_map;
    std::optional<Tensor> w1_bias;
    std::optional<Tensor> w2_bias;
    std::optional<Tensor> w1_scale;
    std::optional<Tensor> w2_scale;
    std::string_view activation;
    Span<Scalar> activation_params;
    std::string_view w1_format;
    std::string_view w2_format;
    bool quantize_input;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
