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
/// sin)`. `inverse` negates the sines. On a GPU, a position out of range leaves its token unturned
/// and is reported by `check_errors`.
///
/// With `q_weight` or `k_weight`, `[head_size]` in any float dtype, each whole head of that tensor
/// first goes through `rms_norm` with `eps` and `weight_bias`, and is rounded to its dtype.
///
/// With an `mrope_section` of three sizes `s` that sum to `R / 2`, `positions` is `[3, T]`, and
/// pair `i` turns by `positions[a]`. `a` is 0 for the first `s[0]` pairs, 1 for the next `s[1]`,
/// and then 2. If `mrope_interleaved`, it is `i % 3` while `i < 3 * s[i % 3]`, and otherwise 0.
///
/// Matches vLLM's `rotary_embedding`, `fused_qk_norm_rope` and `MRotaryEmbedding`.
struct RotaryEmbedding : Operator<RotaryEmbedding> {
  static constexpr std::string_view kSchemas[] = {
      "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
      "Tensor cos_sin_cache, bool is_neox, int rope_dim_offset=0, bool inverse=False, "
      "Tensor? q_weight=None, Tensor? k_weight=None, float eps=1e-6, float weight_bias=0.0, "
      "int[] mrope_section=[], bool mrope_interleaved=False) -> ()",
      "rotary_embedding.cache_first(Tensor positions, Tensor(a!) query, Tensor(b!)? key, Tensor "
      "cos_sin_cache, int head_size, bool is_neox, int rope_dim_offset=0, bool inverse=False, "
      "Tensor? q_weight=None, Tensor? k_weight=None, float eps=1e-6, float weight_bias=0.0, "
      "int[] mrope_section=[], bool mrope_interleaved=False) -> ()"};

  struct Args {
    Tensor positions;
    Tensor query;
    std::optional<Tensor> key;
    std::int64_t head_size;
    Tensor cos_sin_cache;
    bool is_neox;
    std::int64_t rope_dim_offset;
    bool inverse;
    std::optional<Tensor> q_weight;
    std::optional<Tensor> k_weight;
    double eps;
    double weight_bias;
    Span<Scalar> mrope_section;
    bool mrope_interleaved;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
