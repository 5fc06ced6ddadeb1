#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Attention over a latent cache (MLA), in which one vector of a token serves all heads.
///
/// `kv_cache` is `[N, P, C + R]`, as `concat_and_cache_mla` writes it, with `C + R` at most 576. A
/// token's key is its whole vector, and its value the first `head_dim_v = C` elements. `q` is
/// `[B, Lq, H, C + R]` and `out` `[B, Lq, H, C]`, in fp16, bf16 or fp32. `softmax_scale` is the
/// model's, and not `1 / sqrt(C + R)`.
///
/// With a `kv_cache_dtype` of `"auto"`, the cache has the dtype of `q` and `scale` is ignored. With
/// `"fp8"` (the same as `"fp8_e4m3"`) or `"fp8_e5m2"`, it is uint8 or that fp8 dtype, and is
/// multiplied by `scale`, one fp32.
///
/// The rest is as in `flash_attn_with_kvcache`. Matches FlashMLA's `flash_mla_with_kvcache`, except
/// that there is no scheduling call and that `softmax_lse`, fp32 `[B, H, Lq]`, includes the sink.
struct FlashMlaWithKvcache : Operator<FlashMlaWithKvcache> {
  static constexpr std::string_view kSchemas[] = {
      "flash_mla_with_kvcache(Tensor q, Tensor kv_cache, Tensor block_table, Tensor cache_seqlens, "
      "Tensor? sinks, Tensor? scale, int head_dim_v, float softmax_scale, bool causal, "
      "str kv_cache_dtype, Tensor(a!) out, Tensor(b!)? softmax_lse) -> ()"};

  struct Args {
    Tensor q, kv_cache, block_table, cache_seqlens;
    std::optional<Tensor> sinks, scale;
    std::int64_t head_dim_v;
    double softmax_scale;
    bool causal;
    std::string_view kv_cache_dtype;
    Tensor out;
    std::optional<Tensor> softmax_lse;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
