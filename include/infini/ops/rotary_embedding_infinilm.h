#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `rotary_embedding` of whole heads, from `input` into `out`, in the form that InfiniLM calls.
///
/// `input` and `out` are `[S, H, D]` or `[B, S, H, D]`, `pos_ids` is `[S]` or `[B, S]`, and the
/// tables are `[max_position, D / 2]`. `out` may be exactly `input`. **The flag is reversed**: a
/// true `is_neox` pairs `(2 * i, 2 * i + 1)`, and a false one `(i, i + D / 2)`.
struct RotaryEmbeddingInfinilm : Operator<RotaryEmbeddingInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "rotary_embedding_infinilm(Tensor(a) input, Tensor pos_ids, Tensor sin_table, Tensor "
      "cos_table, bool is_neox, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
