#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Rotates each head of `query` and `key`, in place, by the angles of its token's position.
///
/// `positions` is `[T]` or `[B, S]`; `query` and `key` continue that shape with `[heads *
/// head_size]` or `[heads, head_size]`, in fp16, bf16 or fp32. `cos_sin_cache` is `[max_position,
/// R]` in any of those dtypes or fp64: `R / 2` cosines, then `R / 2` sines. Only the `R` elements
/// of a head from `rope_dim_offset` on change. Among them, pair `i` is `(i, i + R / 2)` if
/// `is_neox`, else `(2 * i, 2 * i + 1)`, and `(x, y)` becomes `(x * cos - y * sin, y * cos + x *
/// sin)`. `inverse` negates the sines. On a GPU, a position out of range leaves its token as it was
/// and is reported by `check_errors`.
///
/// Matches vLLM's `rotary_embedding`.
struct RotaryEmbedding : Operator<RotaryEmbedding> {
  static constexpr std::string_view kSchemas[] = {
      "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
      "Tensor cos_sin_cache, bool is_neox, int rope_dim_offset=0, bool inverse=False) -> ()",
      "rotary_embedding.cache_first(Tensor positions, Tensor(a!) query, Tensor(b!)? key, Tensor "
      "cos_sin_cache, int head_size, bool is_neox, int rope_dim_offset=0, bool inverse=False) "
      "-> ()"};

  struct Args {
    Tensor positions;
    Tensor query;
    std::optional<Tensor> key;
    std::int64_t head_size;
    Tensor cos_sin_cache;
    bool is_neox;
    std::int64_t rope_dim_offset;
    bool inverse;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
