#include "infini/ops/flash_attn_varlen_func.h"

#include <algorithm>

#include "core/define.h"
#include "infini/ops/flash_attention.h"
#include "ops/attention/lowering.h"
#include "primitives/attention/padding.h"

namespace infini::ops {
namespace {

using attention::kRagged;
using attention::kTokensThenHeads;

void SetKeyLengths(Attention::Args& lowered, const FlashAttnVarlenFunc::Args& args) {
  const bool needs_offsets = !args.seqused_k || !args.block_table;
  Require(args.cu_seqlens_k || !needs_offsets,
          "cu_seqlens_k may be None only with both seqused_k and block_table");
  if (args.cu_seqlens_k) {
    const attention::Indices offsets =
        attention::IndicesOf({"cu_seqlens_k", *args.cu_seqlens_k}, lowered.batch + 1);
    if (needs_offsets) lowered.key_offsets = offsets;
  }
  if (args.seqused_k) {
    lowered.key_lengths = attention::IndicesOf({"seqused_k", *args.seqused_k}, lowered.batch);
  }
}

Attention::Args Describe(const FlashAttnVarlenFunc::Args& args) {
  Require(args.dropout_p == 0, "dropout_p must be 0, got ", args.dropout_p);
  Require(args.max_seqlen_q >= 0, "max_seqlen_q must not be negative, got ", args.max_seqlen_q);
  Require(args.max_seqlen_k >= 0, "max_seqlen_k must not be negative, got ", args.max_seqlen_k);
  if (args.s_dmask)
    Require(args.s_dmask->numel() == 0, "s_dmask must be empty, got ", *args.s_dmask);

  Attention::Args lowered =
      attention::Describe({"q", args.q}, {"k", args.k}, {"v", args.v}, {"out", args.out}, kRagged,
                          args.block_table ? kTokensThenHeads : kRagged, args.softmax_scale);
  attention::SetRaggedQueries(lowered, {"cu_seqlens_q", args.cu_seqlens_q}, args.max_seqlen_q);
  SetKeyLengths(lowered, args);
  if (args.block_table) attention::SetPages(lowered, {"block_table", *args.block_table});
  lowered.max_keys = static_cast<int>(std::min<std::int64_t>(lowered.max_keys, args.max_seqlen_k));
  attention::SetWindow(lowered, args.causal, args.window_size);
  attention::SetSoftcap(lowered, args.softcap);
  attention::SetAlibi(lowered, args.alibi_slopes);
  attention::SetSinks(lowered, args.sinks);
  attention::SetFp8Scales(lowered, args.q_scale, args.k_scale, args.v_scale);
  attention::RequireLseFlag(args.softmax_lse, "return_attn_probs", args.return_attn_probs);
  attention::SetLse(lowered, args.softmax_lse, args.q);
  return lowered;
}

void RequireStatedSize(const char* name, std::int64_t stated, const char* tensor_name,
                       const Tensor& tensor, Tensor::Index dim) {
  Require(stated == Dim(tensor, dim), name, " must be ", Dim(tensor, dim), " to match ",
          tensor_name, " ", tensor.shape(), ", got ", stated);
}

}  // namespace

void FlashAttnVarlenFunc::Check(const Args& args) { Describe(args); }

void FlashAttnVarlenFunc::Lower(const Context& context, const Args& args) {
  const Attention::Args lowered = Describe(args);
  attention::RunAttention(context, lowered);
  if (args.seqused_k) Run<AttentionPadding>(context, {lowered});
}

INFINI_OPS_DEFINE(FlashAttnVarlenFunc, Attention, AttentionPadding);

void FlashAttention::Forward(const Context& context, const Arguments& arguments) {
  const Tensor query = arguments["query"];
  const Tensor key = arguments["key"];
  const Tensor value = arguments["value"];
  const std::optional<Tensor> query_offsets = arguments["cu_seqlens_q"];
  const std::optional<Tensor> key_offsets = arguments["cu_seqlens_kv"];
  const std::optional<Tensor> block_table = arguments["block_table"];
  const double scale = arguments["scale"];
  const Tensor output = arguments["output"];

  RequireFloat("query", query);
  Attention::Args lowered =
      attention::Describe({"query", query}, {"key", key}, {"value", value}, {"output", output},
                          kRagged, block_table ? kTokensThenHeads : kRagged, scale);
  RequireStatedSize("num_heads", arguments["num_heads"], "query", query, -2);
  RequireStatedSize("num_kv_heads", arguments["num_kv_heads"], "key", key, -2);
  RequireStatedSize("head_size", arguments["head_size"], "query", query, -1);
  if (query_offsets) {
    attention::SetRaggedQueries(lowered, {"cu_seqlens_q", *query_offsets}, lowered.query_tokens);
  }
  if (key_offsets) {
    lowered.key_offsets = attention::IndicesOf({"cu_seqlens_kv", *key_offsets}, lowered.batch + 1);
  } else {
    Require(lowered.batch == 1, "cu_seqlens_kv must be given for ", lowered.batch, " sequences");
  }
  if (block_table) {
    RequireStatedSize("block_size", arguments["block_size"], "key", key, 1);
    attention::SetPages(lowered, {"block_table", *block_table});
  }
  attention::SetWindow(lowered, arguments["causal"], arguments["window_left"],
                       arguments["window_right"]);
  attention::RunAttention(context, lowered);
}

INFINI_OPS_DEFINE(FlashAttention, Attention);

}  // namespace infini::ops
