#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Writes tokens' keys and values into paged caches in the layout of vLLM's paged attention.
///
/// `key` and `value` are `[T, G, D]` in fp16, bf16 or fp32. `key_cache` is `[N, G, D / x, P, x]`
/// and `value_cache` is `[N, G, D, P]`. Token `t` goes to page `slot_mapping[t] / P`, place
/// `slot_mapping[t] % P`. A slot of -1 is padding, and so are the tokens past the end of
/// `slot_mapping`. A slot named twice holds a mixture of its tokens. On a GPU, a slot out of range
/// is skipped and reported by `check_errors`.
///
/// With a `kv_cache_dtype` of `"auto"`, the caches have the dtype of `key` and the scales are
/// ignored and may be `None`. With `"fp8"` (the same as `"fp8_e4m3"`) or `"fp8_e5m2"`, the caches
/// are uint8 or that fp8 dtype and store `value / scale`, saturated; the scales are fp32 and have
/// one element.
///
/// Matches vLLM's `reshape_and_cache`.
struct ReshapeAndCache : Operator<ReshapeAndCache> {
  static constexpr std::string_view kSchemas[] = {
      "reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) "
      "value_cache, Tensor slot_mapping, str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale) -> "
      "()",
      "reshape_and_cache.dtype_last(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) "
      "value_cache, Tensor slot_mapping, Tensor? k_scale, Tensor? v_scale, str kv_cache_dtype) -> "
      "()"};

  struct Args {
    Tensor key;
    Tensor value;
    Tensor key_cache;
    Tensor value_cache;
    Tensor slot_mapping;
    std::string_view kv_cache_dtype;
    std::optional<Tensor> k_scale;
    std::optional<Tensor> v_scale;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
