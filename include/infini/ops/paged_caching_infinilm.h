#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `reshape_and_cache_flash` without fp8, in the form that InfiniLM calls.
///
/// `k` and `v` are `[T, G, D]`, and the caches are `[N, G, P, D]` in the same dtype.
struct PagedCachingInfinilm : Operator<PagedCachingInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "paged_caching_infinilm(Tensor k, Tensor v, Tensor slot_mapping, Tensor(a!) k_cache, "
      "Tensor(b!) v_cache) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
