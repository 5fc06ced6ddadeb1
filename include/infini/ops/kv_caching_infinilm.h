#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Appends to unpaged caches: `k_cache[b, :, n:n + new] = k[b]` with `n = past_kv_lengths[b]`, and
/// likewise for `v`.
///
/// `k` and `v` are `[B, G, new, D]` in fp16, bf16 or fp32, the caches are `[B, G, capacity, D]` in
/// the same dtype, and `past_kv_lengths` is `[B]`. On a GPU, a sequence that does not fit is
/// skipped and reported by `check_errors`.
struct KvCachingInfinilm : Operator<KvCachingInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "kv_caching_infinilm(Tensor k, Tensor v, Tensor past_kv_lengths, Tensor(a!) k_cache, "
      "Tensor(b!) v_cache) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
