#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Causal attention of packed queries over a paged cache.
///
/// `q` and `out` are `[Tq, H, D]`, the caches `[N, G, P, D]` and `block_tables` `[B, pages]`.
/// `cum_seq_lens_q` is `[B + 1]` running totals, and `seq_lens` `[B]` includes the new tokens.
/// Indices are int32, uint32 or int64.
///
/// It is `flash_attn_varlen_func` for caches that keep a head's tokens together.
struct PagedAttentionPrefillInfinilm : Operator<PagedAttentionPrefillInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "paged_attention_prefill_infinilm(Tensor q, Tensor k_cache, Tensor v_cache, "
      "Tensor block_tables, Tensor seq_lens, Tensor cum_seq_lens_q, Tensor? alibi_slopes, "
      "float scale, Tensor(a!) out) -> ()",
  };

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
