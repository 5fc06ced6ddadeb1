#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The linear attention of Gated DeltaNet over packed sequences, which continues from their states.
///
/// `q` and `k` are `[T, Hk, Dk]`, and `v` and `out` `[T, Hv, Dv]`, in fp16, bf16 or fp32. Value
/// head `h` uses key head `h / (Hv / Hk)`, and a head has at most 256 elements. `state` is a pool
/// `[S, Hv, Dv, Dk]`, in fp32 or that dtype, and is carried in fp32 within a call.
///
/// `use_qk_l2norm` divides `q` and `k` by `sqrt(sum(x^2) + 1e-6)`. Then, for each token and head,
/// with `M` its state: `M *= exp(g)`; `M += outer(beta * (v - M @ k), k)`; `out = scale * M @ q`.
/// `scale` defaults to `1 / sqrt(Dk)`. `g <= 0` and `beta` are `[T, Hv]`. With `A_log` and
/// `dt_bias`, both `[Hv]`, they are raw: `beta` becomes `sigmoid(beta)`, and `g` becomes
/// `-exp(A_log) * softplus(g + dt_bias)`. These four may each be fp16, bf16 or fp32.
///
/// `cu_seqlens`, `state_indices` and `has_initial_state` are those of `causal_conv1d`. `max_seqlen`
/// is a hint that picks the kernel; the one for long sequences may round the operands of its
/// products to the dtype.
///
/// `num_accepted_tokens` `[B]` turns on speculation: `a >= 1` tokens of the previous call were
/// kept. `state_indices` is then `[B, n]`. The state is read from entry `a - 1`, where -1 is
/// padding, and stored after token `i` in entry `i`, unless that is -1. A length or `a` above `n`
/// is a bad index.
///
/// Matches FLA's `chunk_gated_delta_rule` and `fused_recurrent_gated_delta_rule`, and vLLM's
/// `fused_sigmoid_gating_delta_rule_update`. The state of `transformers` is the transposed view.
struct GatedDeltaRule : Operator<GatedDeltaRule> {
  static constexpr std::string_view kSchemas[] = {
      "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, "
      "Tensor? dt_bias, Tensor? cu_seqlens, Tensor? state_indices, Tensor? has_initial_state, "
      "Tensor? num_accepted_tokens, int max_seqlen, float? scale, bool use_qk_l2norm=True, "
      "Tensor(a!) state, Tensor(b!) out) -> ()"};

  struct Args {
    Tensor q, k, v;
    Tensor g, beta;
    std::optional<Tensor> A_log, dt_bias;
    std::optional<Tensor> cu_seqlens, state_indices, has_initial_state, num_accepted_tokens;
    std::int64_t max_seqlen;
    std::optional<double> scale;
    bool use_qk_l2norm;
    Tensor state;
    Tensor out;
  };

  static void Check(const Args& args);
};

}  // namespace infini::ops
