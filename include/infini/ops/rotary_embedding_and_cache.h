#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `rotary_embedding` on `query` and `key`, then `reshape_and_cache_flash` of the rotated `key` and
/// of `value`: the same bits, from one GPU kernel.
///
/// `positions` is `[T]`, or `[3, T]` with `mrope_section`. `query`, `key` and `value` are
/// `[T, heads * head_size]` or `[T, heads, head_size]`, and may be slices of one buffer. The scales
/// may be `None` if `kv_cache_dtype` is `"auto"`. The rest is as in those two operators.
///
/// Matches vLLM's `rotary_embedding` followed by its `reshape_and_cache_flash`, and with the norms
/// its `fused_qknorm_rope_cache`.
struct RotaryEmbeddingAndCache : Operator<RotaryEmbeddingAndCache> {
  static constexpr std::string_view kSchemas[] = {
      "rotary_embedding_and_cache(Tensor positions, Tensor(a!) query, Tensor(b!) key, Tensor "
      "value, int head_size, Tensor cos_sin_cache, bool is_neox, Tensor slot_mapping, Tensor? "
      "k_scale, Tensor? v_scale, str kv_cache_dtype, Tensor(c!) key_cache, Tensor(d!) "
      "value_cache, Tensor? q_weight=None, Tensor? k_weight=None, float eps=1e-6, "
      "float weight_bias=0.0, int[] mrope_section=[], bool mrope_interleaved=False) -> ()"};

  struct Args {
    Tensor positions;
    Tensor query;
    Tensor key;
    Tensor value;
    std::int64_t head_size;
    Tensor cos_sin_cache;
    bool is_neox;
    Tensor slot_mapping;
    std::optional<Tensor> k_scale;
    std::optional<Tensor> v_scale;
    std::string_view kv_cache_dtype;
    Tensor key_cache;
    Tensor value_cache;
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
