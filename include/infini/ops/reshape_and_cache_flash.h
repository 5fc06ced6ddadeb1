#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Writes tokens' keys and values into paged caches in the layout of the `flash_attn` operators.
///
/// `key` and `value` are `[T, G, D]` in fp16, bf16 or fp32, and both caches are `[N, P, G, D]`.
/// Token `t` goes to page `slot_mapping[t] / P`, place `slot_mapping[t] % P`. A slot of -1 is
/// padding, and so are the tokens past the end of `slot_mapping`. A slot named twice holds a
/// mixture of its tokens. On a GPU, a slot out of range is skipped and reported by `check_errors`.
///
/// With a `kv_cache_dtype` of `"auto"`, the caches have the dtype of `key` and the scales are
/// ignored and may be `None`. With `"fp8"` (the same as `"fp8_e4m3"`) or `"fp8_e5m2"`, the caches
/// are uint8 or that fp8 dtype and store `value / scale`, saturated; the scales are fp32 and have
/// 1 or `G` elements.
///
/// Matches vLLM's `reshape_and_cache_flash`, whose order of arguments is the second one here. Only
/// the caches' rank tells the two apart, so in `torch.ops.infini` name that overload.
struct ReshapeAndCacheFlash : Operator<ReshapeAndCacheFlash> {
  static constexpr std::string_view kSchemas[] = {
      "reshape_and_cache_flash(Tensor key, Tensor value, Tensor slot_mapping, Tensor? k_scale, "
      "Tensor? v_scale, str kv_cache_dtype, Tensor(a!) key_cache, Tensor(b!) value_cache) -> ()",
      "reshape_and_cache_flash.caches_first(Tensor key, Tensor value, Tensor(a!) key_cache, "
      "Tensor(b!) value_cache, Tensor slot_mapping, str kv_cache_dtype, Tensor? k_scale, "
      "Tensor? v_scale) -> ()"};

  struct Args {
    Tensor key;
    Tensor value;
    Tensor slot_mapping;
    std::optional<Tensor> k_scale;
    std::optional<Tensor> v_scale;
    std::string_view kv_cache_dtype;
    Tensor key_cache;
    Tensor value_cache;
  };

  static bool IsDoubtful(const Arguments& arguments);
  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
