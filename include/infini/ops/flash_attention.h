#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `flash_attn_varlen_func` with its sizes spelled out.
///
/// `query` is `[Tq, num_heads, head_size]`. `key` and `value` are `[Tk, num_kv_heads, head_size]`,
/// or `[N, block_size, num_kv_heads, head_size]` with `block_table`. Where offsets are left out,
/// all the tokens are one sequence.
///
/// \deprecated Use `scaled_dot_product_attention`, or `flash_attn_varlen_func` for packed or paged
/// sequences. This operator will keep working.
struct FlashAttention : Operator<FlashAttention> {
  static constexpr std::string_view kSchemas[] = {
      "flash_attention(Tensor query, Tensor key, Tensor value, Tensor? cu_seqlens_q, "
      "Tensor? cu_seqlens_kv, Tensor? block_table, int num_heads, int num_kv_heads, int head_size, "
      "float scale, bool causal, int window_left, int window_right, int block_size, "
      "Tensor(a!) output) -> ()",
  };

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
