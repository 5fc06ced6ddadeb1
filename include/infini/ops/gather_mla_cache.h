#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Reads tokens back from a latent cache: the reverse of `concat_and_cache_mla`.
///
/// `kv_cache` is `[N, P, C + R]`, `slots` `[T]`, and `out` `[T, C + R]` in fp16, bf16 or fp32. An
/// fp8 cache is multiplied by `scale`. A slot of -1 gives zeros. So does one out of range on a GPU,
/// which `check_errors` reports. It does the work of vLLM's `gather_and_maybe_dequant_cache`.
struct GatherMlaCache : Operator<GatherMlaCache> {
  static constexpr std::string_view kSchemas[] = {
      "gather_mla_cache(Tensor kv_cache, Tensor slots, Tensor? scale, str kv_cache_dtype, "
      "Tensor(a!) out) -> ()"};

  struct Args {
    Tensor kv_cache;
    Tensor slots;
    std::optional<Tensor> scale;
    std::string_view kv_cache_dtype;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
