#pragma once

// What a call of a public attention operator asks of a kernel that takes the operator whole.

#include "infini/ops/flash_attn_varlen_func.h"
#include "infini/ops/flash_attn_with_kvcache.h"
#include "infini/ops/scaled_dot_product_attention.h"
#include "primitives/attention/features.h"

namespace infini::ops {
namespace attention {

// The options that both flash operators have.
template <typename Args>
Features FeaturesOfFlash(const Args& args) {
  const bool has_window =
      args.causal || args.window_size[0].integer >= 0 || args.window_size[1].integer >= 0;
  return Features(args.out.dtype())
      .AddIf(args.block_table.has_value(), Feature::kPages)
      .AddIf(has_window, Feature::kWindow)
      .AddIf(args.softcap > 0, Feature::kSoftcap)
      .AddIf(args.alibi_slopes.has_value(), Feature::kAlibi)
      .AddIf(args.sinks.has_value(), Feature::kSinks)
      .AddIf(args.softmax_lse.has_value(), Feature::kLogSumExp)
      .AddIf(args.q.dtype() != args.out.dtype(), Feature::kFloat8Queries);
}

}  // namespace attention

inline Features FeaturesOf(const FlashAttnVarlenFunc::Args& args) {
  using attention::Feature;
  return Features(attention::FeaturesOfFlash(args), args.k.dtype())
      .AddIf(args.seqused_k.has_value(), Features(Feature::kKeyLengths, Feature::kPaddedQueries));
}

inline Features FeaturesOf(const FlashAttnWithKvcache::Args& args) {
  using attention::Feature;
  return Features(attention::FeaturesOfFlash(args), args.k_cache.dtype())
      .AddIf(!args.cache_seqlens.is_none(), Feature::kKeyLengths)
      .AddIf(args.cache_batch_idx.has_value(), Feature::kEntryIds)
      .AddIf(args.cache_leftpad.has_value(), Feature::kLeftPads)
      .AddIf(args.k.has_value(), Feature::kAppend)
      .AddIf(args.rotary_cos.has_value(), Feature::kRotary);
}

inline Features FeaturesOf(const ScaledDotProductAttention::Args& args) {
  using attention::Feature;
  Features used(args.query.dtype());
  if (args.attn_mask) used.Add(attention::MaskFeature(args.attn_mask->dtype(), args.query.dtype()));
  return used.AddIf(args.is_causal, Feature::kWindow).AddIf(args.dropout_p > 0, Feature::kDropout);
}

}  // namespace infini::ops
