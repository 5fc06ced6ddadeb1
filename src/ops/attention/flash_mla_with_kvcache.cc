#include "infini/ops/flash_mla_with_kvcache.h"

#include "core/define.h"
#include "ops/attention/lowering.h"
#include "ops/cache/cache_checks.h"

namespace infini::ops {
namespace {

using attention::kTokensThenHeads;

Attention::Args Describe(const FlashMlaWithKvcache::Args& args) {
  const Tensor keys = LatentCacheOf(args.kv_cache, args.kv_cache_dtype, args.scale, {"q", args.q});
  const std::int64_t width = Dim(keys, 2);
  Require(args.head_dim_v >= 0 && args.head_dim_v <= width, "head_dim_v must be from 0 to ", width,
          " to match kv_cache ", keys.shape(), ", got ", args.head_dim_v);
  const Tensor values = Narrow(keys, 2, 0, args.head_dim_v);

  Attention::Args lowered = attention::Describe(
      {"q", args.q}, {"kv_cache", keys}, {"kv_cache", values}, {"out", args.out}, kTokensThenHeads,
      {0, 1, attention::Layout::kNone}, args.softmax_scale);
  attention::SetPages(lowered, {"block_table", args.block_table});
  lowered.key_lengths = attention::IndicesOf({"cache_seqlens", args.cache_seqlens}, lowered.batch);
  attention::SetWindow(lowered, args.causal, -1, -1);
  attention::SetSinks(lowered, args.sinks);
  attention::SetFp8Scales(lowered, std::nullopt, args.scale, args.scale);
  attention::SetLse(lowered, args.softmax_lse, args.q);
  return lowered;
}

}  // namespace

void FlashMlaWithKvcache::Check(const Args& args) { Describe(args); }

void FlashMlaWithKvcache::Lower(const Context& context, const Args& args) {
  attention::RunAttention(context, Describe(args));
}

INFINI_OPS_DEFINE(FlashMlaWithKvcache, Attention);

}  // namespace infini::ops
