#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Keeps a prefix of each row's drafted tokens and draws one more, so that all follow the target.
///
/// `draft_token_ids` `[B, n]` were drawn from fp32 `draft_probs` `q` `[B, n, V]`, or without it
/// were certain. fp32 `target_probs` `p` is `[B, n + 1, V]`. Draft `d` at place `i` is kept if `u *
/// q[i, d] < p[i, d]`, for a uniform `u`. The first refusal draws instead from `max(p[i] - q[i],
/// 0)`, or from `p[i]` if that is all zero. Place `n`, or an id of -1, draws from `p[i]`. A token
/// of zero probability never comes out, unless all are: then id 0 does. In a draw, NaN counts as 0,
/// and more than 1 as 1.
///
/// int32 or int64 `out` `[B, n + 1]` gets the kept tokens, the drawn one, and then -1. Integer
/// `num_accepted_tokens` `[B]` gets their number, the drawn one included. On a GPU, an id out of
/// range counts as -1 and is reported by `check_errors`.
///
/// int64 `seed` and `offset` are `[1]` or `[B]`, as in `top_k_top_p_sample_infinilm`. Place `i`
/// uses that sampler's random block at `offset + i`: `u` is word 0 times `2^-32`, and words 2 and 3
/// make the draw. So advance `offset` by `n + 1`, and draw the drafts with another seed.
///
/// Matches FlashInfer's `chain_speculative_sampling`, whose count leaves out the drawn token.
struct ChainSpeculativeSampling : Operator<ChainSpeculativeSampling> {
  static constexpr std::string_view kSchemas[] = {
      "chain_speculative_sampling(Tensor? draft_probs, Tensor draft_token_ids, Tensor "
      "target_probs, Tensor seed, Tensor offset, Tensor(a!) out, Tensor(b!) num_accepted_tokens) "
      "-> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
