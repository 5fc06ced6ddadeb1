#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// A causal convolution of each channel over packed sequences, which continues from their states.
///
/// `x` and `out` are `[T, C]` in fp16, bf16 or fp32, and may be the same tensor. `weight` is
/// `[C, W]` with `2 <= W <= 8`, and `bias` is `[C]`. `conv_state` is a pool `[S, C, L]` of past
/// inputs, oldest first, with `L >= W - 1`; it is fastest with `C` contiguous.
///
/// Let `z` be a state's first `W - 1` columns, followed by its sequence. Then
/// `out[t] = f(bias + sum(weight[i] * z[t + i]))`, where `activation` names `f`: `"silu"` or
/// `"none"`. The last `W - 1` of `z` go back to those columns.
///
/// `cu_seqlens` `[B + 1]` has the sequences' offsets; without it each token is a sequence.
/// `state_indices` `[B]` names their states, by default `b`. Index -1 is padding: its rows of `out`
/// become 0, as do those past the last sequence. Where bool `has_initial_state` `[B]` is false, the
/// state counts as zeros and is not read. An empty sequence changes nothing.
///
/// `num_accepted_tokens` `[B]` turns on speculation: `a >= 1` tokens of the previous call were
/// kept. `z` then starts at column `a - 1`, and all of it but its first element is stored from
/// column 0. What does not fit `L` is a bad index.
///
/// Matches vLLM's `causal_conv1d_update`, and its `causal_conv1d_fn` with `x` transposed.
struct CausalConv1d : Operator<CausalConv1d> {
  static constexpr std::string_view kSchemas[] = {
      "causal_conv1d(Tensor(a) x, Tensor weight, Tensor? bias, Tensor? cu_seqlens, "
      "Tensor? state_indices, Tensor? has_initial_state, Tensor? num_accepted_tokens, "
      "str activation=\"silu\", Tensor(b!) conv_state, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor x, weight;
    std::optional<Tensor> bias;
    std::optional<Tensor> cu_seqlens, state_indices, has_initial_state, num_accepted_tokens;
    std::string_view activation;
    Tensor conv_state;
    Tensor out;
  };

  static void Check(const Args& args);
};

}  // namespace infini::ops
