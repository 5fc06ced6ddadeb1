#pragma once

#include <utility>

#include "infini/ops/operator.h"

namespace infini::ops {

/// Attention over a KV cache, which it can first append to, as
/// `flash_attn.flash_attn_with_kvcache`.
///
/// `q` is `[B, Lq, H, D]` and `out` `[B, Lq, H, Dv]`. The caches are `[Bc, capacity, G, D]` (`Dv`
/// for values), with sequence `b` in entry `cache_batch_idx[b]`, by default `b`. With `block_table`
/// `[B, pages]` they are `[N, P, G, D]` instead.
///
/// - `cache_seqlens` is `[B]`, an int, or `None` for the full capacity. It is never changed, and is
///   read on the device, so one captured graph serves every step. Keys before `cache_leftpad[b]`
///   are left out.
/// - `k` and `v`, `[B, new, G, D]`, are first written at `cache_seqlens` and count as keys. An fp8
///   cache stores them divided by `k_scale` and `v_scale`, saturated. Without them the caches are
///   only read, so they may be read-only, expanded, or views of each other. fp8 queries take none.
/// - `rotary_cos` and `rotary_sin`, `[max_position, R / 2]`, turn the first `R` elements of new key
///   `i` at position `cache_seqlens + i`. Query `i` is turned likewise when causal or windowed,
///   else at `cache_seqlens`. Pairs are `(2i, 2i + 1)` if `rotary_interleaved`, else
///   `(i, i + R / 2)`. `q` and `k` stay unchanged.
/// - `softmax_lse`, fp32 `[B, H, Lq]`, is given exactly when `return_softmax_lse` is set.
///
/// `num_splits` is a hint. The dtypes and the other options are those of `flash_attn_varlen_func`.
struct FlashAttnWithKvcache : Operator<FlashAttnWithKvcache> {
  static constexpr std::string_view kSchemas[] = {
      "flash_attn_with_kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, "
      "Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? cache_seqlens, "
      "Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, Tensor? alibi_slopes, "
      "float? softmax_scale, bool causal=False, int[] window_size=[-1, -1], float softcap=0.0, "
      "bool rotary_interleaved=True, int num_splits=0, bool return_softmax_lse=False, "
      "Tensor(c!) out, Tensor(d!)? softmax_lse, Tensor? k_scale=None, Tensor? v_scale=None, "
      "Tensor? q_scale=None, Tensor? sinks=None) -> ()",
      "flash_attn_with_kvcache.one_length(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, "
      "Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, int cache_seqlens, "
      "Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, Tensor? alibi_slopes, "
      "float? softmax_scale, bool causal=False, int[] window_size=[-1, -1], float softcap=0.0, "
      "bool rotary_interleaved=True, int num_splits=0, bool return_softmax_lse=False, "
      "Tensor(c!) out, Tensor(d!)? softmax_lse, Tensor? k_scale=None, Tensor? v_scale=None, "
      "Tensor? q_scale=None, Tensor? sinks=None) -> ()",
      // NOLINTNEXTLINE(bugprone-suspicious-missing-comma)
      "flash_attn_with_kvcache.whole_cache(Tensor q, Tensor k_cache, Tensor v_cache, "
      "Tensor(a!) out) -> ()",
      "flash_attn_with_kvcache.read_only(Tensor q, Tensor k_cache, Tensor v_cache, "
      "Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
      "Tensor? block_table, Tensor? alibi_slopes, float? softmax_scale, bool causal, "
      "int[] window_size, float softcap, int num_splits, bool return_softmax_lse, Tensor(a!) out, "
      "Tensor(b!)? softmax_lse, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? q_scale=None, "
      "Tensor? sinks=None) -> ()",
      "flash_attn_with_kvcache.read_only_one_length(Tensor q, Tensor k_cache, Tensor v_cache, "
      "int cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
      "Tensor? block_table, Tensor? alibi_slopes, float? softmax_scale, bool causal, "
      "int[] window_size, float softcap, int num_splits, bool return_softmax_lse, Tensor(a!) out, "
      "Tensor(b!)? softmax_lse, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? q_scale=None, "
      "Tensor? sinks=None) -> ()",
  };
  static constexpr std::pair<std::string_view, std::string_view> kWrittenOnlyWith[] = {
      {"k_cache", "k"}, {"v_cache", "k"}};

  struct Args {
    Tensor q, k_cache, v_cache;
    std::optional<Tensor> k, v;
    std::optional<Tensor> rotary_cos, rotary_sin;
    Value cache_seqlens;  ///< A tensor, an integer or none.
    std::optional<Tensor> cache_batch_idx, cache_leftpad, block_table, alibi_slopes;
    std::optional<double> softmax_scale;
    bool causal;
    Span<Scalar> window_size;
    double softcap;
    bool rotary_interleaved;
    std::int64_t num_splits;
    bool return_softmax_lse;
    Tensor out;
    std::optional<Tensor> softmax_lse;
    std::optional<Tensor> k_scale, v_scale;
    std::optional<Tensor> q_scale = std::nullopt, sinks = std::nullopt;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
