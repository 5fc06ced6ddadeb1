#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Attention of one query per sequence over a paged cache.
///
/// `q` and `out` are `[B, H, D]`, the caches `[N, G, P, D]`, `block_tables` `[B, pages]` and
/// `seq_lens` `[B]`. Indices are int32, uint32 or int64.
///
/// It is `flash_attn_with_kvcache` for caches that keep a head's tokens together.
struct PagedAttentionInfinilm : Operator<PagedAttentionInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "paged_attention_infinilm(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_tables, "
      "Tensor seq_lens, Tensor? alibi_slopes, float scale, Tensor(a!) out) -> ()",
  };

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
