#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Writes tokens into the latent cache that `flash_mla_with_kvcache` reads.
///
/// `kv_c` is `[T, C]` and `k_pe` `[T, R]`, in fp16, bf16 or fp32; without `k_pe`, `R` is 0.
/// `kv_cache` is `[N, P, C + R]`, and holds the two side by side. Slots and formats are those of
/// `reshape_and_cache_flash`, with one fp32 `scale`. Matches vLLM's `concat_and_cache_mla`.
struct ConcatAndCacheMla : Operator<ConcatAndCacheMla> {
  static constexpr std::string_view kSchemas[] = {
      "concat_and_cache_mla(Tensor kv_c, Tensor? k_pe, Tensor slot_mapping, Tensor? scale, "
      "str kv_cache_dtype, Tensor(a!) kv_cache) -> ()"};

  struct Args {
    Tensor kv_c;
    std::optional<Tensor> k_pe;
    Tensor slot_mapping;
    std::optional<Tensor> scale;
    std::string_view kv_cache_dtype;
    Tensor kv_cache;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
