#include "infini/ops/flash_attn_with_kvcache.h"

#include <algorithm>

#include "core/define.h"
#include "ops/attention/lowering.h"
#include "primitives/attention/cache_append.h"

namespace infini::ops {
namespace {

using attention::IndicesOf;
using attention::kTokensThenHeads;
using Args = FlashAttnWithKvcache::Args;

void SetEntries(Attention::Args& lowered, const Args& args) {
  if (args.block_table) {
    Require(!args.cache_batch_idx, "cache_batch_idx must be None with a block_table");
    attention::SetPages(lowered, {"block_table", *args.block_table});
  } else if (args.cache_batch_idx) {
    lowered.kv_entry_ids = IndicesOf({"cache_batch_idx", *args.cache_batch_idx}, lowered.batch);
  } else {
    Require(lowered.kv_entries >= lowered.batch, "k_cache must have an entry for each of the ",
            lowered.batch, " sequences, got ", args.k_cache);
  }
}

void SetNewTokens(CacheAppend::Args& lowered, const Args& args) {
  Require(args.k.has_value() == args.v.has_value(), "k and v must be given together, got only ",
          args.k ? "k" : "v");
  if (!args.k || !args.v) return;
  Require(!lowered.attention.HasFloat8Queries(), "k must be None with fp8 queries, got ", *args.k);
  RequireRank("k", *args.k, 4);
  RequireSameDataType("k", *args.k, "q", args.q);
  RequireSameDataType("v", *args.v, "q", args.q);
  Tensor::Shape shape{args.q.size(0), args.k->size(1), args.k_cache.size(2), args.k_cache.size(3)};
  RequireShape("k", *args.k, shape, "k_cache", args.k_cache);
  shape.back() = args.v_cache.size(3);
  RequireShape("v", *args.v, shape, "v_cache", args.v_cache);
  lowered.new_keys = attention::OperandOf(*args.k, kTokensThenHeads);
  lowered.new_values = attention::OperandOf(*args.v, kTokensThenHeads);
  lowered.attention.appended_keys = attention::RequireCount({"k", *args.k}, Dim(*args.k, 1));
}

attention::AngleTable AngleTableOf(const Tensor& table) {
  return {table.data(), table.stride(0), table.stride(1), table.dtype()};
}

void SetRotary(CacheAppend::Args& lowered, const Args& args) {
  Require(args.rotary_cos.has_value() == args.rotary_sin.has_value(),
          "rotary_cos and rotary_sin must be given together, got only ",
          args.rotary_cos ? "rotary_cos" : "rotary_sin");
  if (!args.rotary_cos || !args.rotary_sin) return;
  const Tensor& cos = *args.rotary_cos;
  Attention::Args& attention = lowered.attention;
  Require(args.k.has_value(), "rotary_cos and rotary_sin need new keys, but k is None");
  RequireFloat("rotary_cos", cos);
  RequireRank("rotary_cos", cos, 2);
  RequireAlike("rotary_sin", *args.rotary_sin, "rotary_cos", cos);
  Require(Dim(cos, 1) <= attention.head_dim / 2, "rotary_cos may have at most ",
          attention.head_dim / 2, " columns for head size ", attention.head_dim, ", got ", cos);

  const bool queries_advance =
      args.causal || args.window_size[0].integer >= 0 || args.window_size[1].integer >= 0;
  lowered.rotary = {AngleTableOf(cos), AngleTableOf(*args.rotary_sin),
                    static_cast<int>(Dim(cos, 1)), args.rotary_interleaved, queries_advance};
  const int positions_used =
      std::max(attention.appended_keys, queries_advance ? attention.max_queries : 1);
  Require(Dim(cos, 0) >= positions_used, "rotary_cos must have at least ", positions_used,
          " positions, got ", cos);
  attention.max_cached_keys =
      static_cast<int>(std::min<std::int64_t>(Dim(cos, 0) - positions_used, attention::kMaxLength));
}

void SetLengths(Attention::Args& lowered, const Args& args) {
  if (args.cache_leftpad) {
    lowered.left_pads = IndicesOf({"cache_leftpad", *args.cache_leftpad}, lowered.batch);
  }
  if (args.cache_seqlens.kind() == Value::Kind::kTensor) {
    lowered.key_lengths = IndicesOf({"cache_seqlens", args.cache_seqlens.tensor()}, lowered.batch);
    return;
  }
  const std::int64_t capacity = lowered.capacity();
  const std::int64_t cached =
      args.cache_seqlens.is_none() ? capacity : args.cache_seqlens.scalar().integer;
  RequireIndex(
      args.cache_seqlens.is_none() ? "cache_seqlens, as None," : "cache_seqlens", cached,
      std::min<std::int64_t>(capacity - lowered.appended_keys, lowered.max_cached_keys) + 1);
  lowered.max_keys = static_cast<int>(cached) + lowered.appended_keys;
}

CacheAppend::Args Describe(const Args& args) {
  Require(args.num_splits >= 0, "num_splits must not be negative, got ", args.num_splits);
  CacheAppend::Args lowered;
  Attention::Args& attention = lowered.attention;
  attention = attention::Describe({"q", args.q}, {"k_cache", args.k_cache},
                                  {"v_cache", args.v_cache}, {"out", args.out}, kTokensThenHeads,
                                  kTokensThenHeads, args.softmax_scale);
  attention::SetWindow(attention, args.causal, args.window_size);
  attention::SetSoftcap(attention, args.softcap);
  attention::SetAlibi(attention, args.alibi_slopes);
  attention::SetSinks(attention, args.sinks);
  attention::SetFp8Scales(attention, args.q_scale, args.k_scale, args.v_scale);
  SetEntries(attention, args);
  SetNewTokens(lowered, args);
  SetRotary(lowered, args);
  SetLengths(attention, args);
  attention::RequireLseFlag(args.softmax_lse, "return_softmax_lse", args.return_softmax_lse);
  attention::SetLse(attention, args.softmax_lse, args.q);
  return lowered;
}

}  // namespace

void FlashAttnWithKvcache::Check(const Args& args) { Describe(args); }

void FlashAttnWithKvcache::Lower(const Context& context, const Args& args) {
  const CacheAppend::Args lowered = Describe(args);
  if (!args.k) return attention::RunAttention(context, lowered.attention);
  attention::RequireValidIndices(context, lowered.attention);
  Run<CacheAppend>(context, lowered);
}

INFINI_OPS_DEFINE(FlashAttnWithKvcache, Attention, CacheAppend);

}  // namespace infini::ops
