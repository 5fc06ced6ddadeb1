#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Attention over sequences of different lengths, as `flash_attn.flash_attn_varlen_func`.
///
/// `q` is `[Tq, H, D]`, `k` `[Tk, G, D]`, `v` `[Tk, G, Dv]` and `out` `[Tq, H, Dv]`, in fp16, bf16
/// or fp32, with head sizes up to 576. Query head `h` uses KV head `h / (H / G)`. `cu_seqlens_q`
/// and `cu_seqlens_k` are `[B + 1]` running totals. A sequence with more than `max_seqlen_q`
/// queries is out of range; `max_seqlen_k` is a hint. With `block_table` `[B, pages]`, `k` and `v`
/// are `[N, P, G, D]`, and key `j` of sequence `b` is in page `block_table[b, j / P]`.
///
/// Query `i` of `Lq` stands at key `c = i + Lk - Lq`. Its score for key `j` is
/// `s = softmax_scale * dot(q, k)`, where the scale defaults to `1 / sqrt(D)`.
///
/// - `causal` keeps `j <= c`. `window_size = [left, right]` keeps `c - left <= j <= c + right`,
///   where -1 is unbounded. A query that sees no key gives zeros.
/// - `softcap > 0` turns `s` into `softcap * tanh(s / softcap)`. Then fp32 `alibi_slopes`, `[H]` or
///   `[B, H]`, adds `-slope * abs(c - j)`.
/// - `k` and `v` may be `float8_e4m3fn` or `float8_e5m2`. They are then multiplied by fp32
///   `k_scale` and `v_scale`, of 1 or `G` elements, which are otherwise ignored.
/// - `q` may then have that dtype too, and is multiplied by `q_scale` likewise, which must
///   otherwise be `None`. `out` is fp16 or bf16, and the softmax weights may be rounded to fp8.
/// - `sinks`, `[H]` in any float dtype, is one more score for each query of a head, whose value is
///   zero. It is not scaled, capped or masked, and -inf means none.
/// - `seqused_k`, `[B]`, is each sequence's `Lk`. `cu_seqlens_k` then gives only the starts, and a
///   length past the next start is out of range; with `block_table` it is not read and may be
///   `None`. Queries past `cu_seqlens_q[B]`, such as a graph's padding, then see no key.
/// - `softmax_lse`, fp32 `[H, Tq]`, is given exactly when `return_attn_probs` is set. It receives
///   the log-sum-exp of the scores, the sink included, or +inf where there are none.
///
/// `dropout_p` must be 0 and `s_dmask` empty. The result is always deterministic.
struct FlashAttnVarlenFunc : Operator<FlashAttnVarlenFunc> {
  static constexpr std::string_view kSchemas[] = {
      "flash_attn_varlen_func(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, "
      "Tensor? cu_seqlens_k, Tensor? alibi_slopes, Tensor? block_table, int max_seqlen_q, "
      "int max_seqlen_k, float dropout_p=0.0, float? softmax_scale=None, bool causal=False, "
      "int[] window_size=[-1, -1], float softcap=0.0, bool deterministic=False, "
      "bool return_attn_probs=False, Tensor(a!) out, "
      "Tensor(b!)? softmax_lse, Tensor(c!)? s_dmask, Tensor? k_scale=None, Tensor? v_scale=None, "
      "Tensor? q_scale=None, Tensor? sinks=None, Tensor? seqused_k=None) -> ()",
      "flash_attn_varlen_func.upstream(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, "
      "Tensor cu_seqlens_k, int max_seqlen_q, int max_seqlen_k, float dropout_p=0.0, "
      "float? softmax_scale=None, bool causal=False, int[] window_size=[-1, -1], "
      "float softcap=0.0, Tensor? alibi_slopes=None, bool deterministic=False, "
      "bool return_attn_probs=False, Tensor? block_table=None, Tensor(a!) out) -> ()",
  };

  struct Args {
    Tensor q, k, v;
    Tensor cu_seqlens_q;
    std::optional<Tensor> cu_seqlens_k;
    std::optional<Tensor> alibi_slopes, block_table;
    std::int64_t max_seqlen_q, max_seqlen_k;
    double dropout_p;
    std::optional<double> softmax_scale;
    bool causal;
    Span<Scalar> window_size;
    double softcap;
    bool deterministic, return_attn_probs;
    Tensor out;
    std::optional<Tensor> softmax_lse, s_dmask;
    std::optional<Tensor> k_scale, v_scale;
    std::optional<Tensor> q_scale = std::nullopt, sinks = std::nullopt, seqused_k = std::nullopt;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
