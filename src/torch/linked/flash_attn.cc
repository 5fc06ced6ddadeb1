// Slot 16 of the flash pair: the `flash_attn` package.

#include <ATen/ops/full.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "infini/ops/flash_attn_varlen_func.h"
#include "infini/ops/flash_attn_with_kvcache.h"
#include "primitives/attention/operator_features.h"
#include "torch/flash_arguments.h"
#include "torch/linked/provider_call.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

constexpr char kFlashVarlen[] = "flash_attn::_flash_attn_varlen_forward";
// `infini.ops._torch_backend` registers this one, which forwards to the package's function.
constexpr char kFlashKvcache[] = "infini_linked::flash_attn_with_kvcache";

// Under a causal mask the package adds `slope * j` for ALiBi, which differs from our bias by a
// constant in each row: the same softmax, but another log-sum-exp.
template <typename Args>
bool ShiftsLogSumExp(const Args& args) {
  return args.alibi_slopes && args.softmax_lse && (args.causal || args.window_size[1].real == 0);
}

bool LinkedVarlen(const Context& /*context*/, const FlashAttnVarlenFunc::Args& args) {
  if (!FlashTakes(args.q, args.v) || ShiftsLogSumExp(args)) return false;
  if (args.block_table && !(FlashTakesCache(args.k, true) && FlashTakesCache(args.v, true))) {
    return false;
  }
  if (args.cu_seqlens_q.numel() < 2) return true;  // No sequence.
  const VarlenInputs in(args);
  const torch::jit::Stack results = ProviderCall(kFlashVarlen)
                                        .Set("q", in.q)
                                        .Set("k", in.k)
                                        .Set("v", in.v)
                                        .Set("cu_seqlens_q", in.cu_seqlens_q)
                                        .Set("cu_seqlens_k", in.cu_seqlens_k)
                                        .Set("max_seqlen_q", in.max_seqlen_q)
                                        .Set("max_seqlen_k", in.max_seqlen_k)
                                        .Set("dropout_p", 0.0)
                                        .Set("softmax_scale", in.scale)
                                        .Set("causal", args.causal)
                                        .Set("window_size_left", in.window_left)
                                        .Set("window_size_right", in.window_right)
                                        .Set("softcap", std::max(args.softcap, 0.0))
                                        .Read("alibi_slopes", args.alibi_slopes)
                                        .Set("block_table", BorrowInt32(args.block_table))
                                        .Run();
  Store(results.at(0).toTensor(), args.out);
  if (args.softmax_lse) Store(results.at(1).toTensor(), *args.softmax_lse);
  return true;
}

c10::IValue LengthsOf(const FlashAttnWithKvcache::Args& args, const at::Tensor& q) {
  if (args.cache_seqlens.is_none()) return {};
  if (args.cache_seqlens.kind() == Value::Kind::kTensor) {
    return BorrowInt32(args.cache_seqlens.tensor());
  }
  // The package would give one length to each entry of the cache, not to each sequence.
  return at::full({q.size(0)}, args.cache_seqlens.scalar().integer, q.options().dtype(c10::kInt));
}

bool LinkedKvcache(const Context& /*context*/, const FlashAttnWithKvcache::Args& args) {
  const bool is_paged = args.block_table.has_value();
  if (!FlashTakes(args.q, args.v_cache) || !FlashTakesCache(args.k_cache, is_paged) ||
      !FlashTakesCache(args.v_cache, is_paged)) {
    return false;
  }
  if (is_paged && (args.cache_batch_idx || args.cache_leftpad)) return false;
  if (args.rotary_cos &&
      (args.rotary_cos->dtype() != args.q.dtype() || args.rotary_cos->size(1) % 8 != 0)) {
    return false;
  }
  if (ShiftsLogSumExp(args)) return false;
  if (args.out.numel() == 0 && !args.k) return true;
  at::Tensor q = BorrowRows(args.q);
  const double scale = PositiveScale(args.softmax_scale, q);
  const auto rows = [](const std::optional<Tensor>& tensor) {
    return tensor ? c10::IValue(BorrowRows(*tensor)) : c10::IValue();
  };
  const c10::List<std::int64_t> window(
      {WindowSide(args.window_size[0]), WindowSide(args.window_size[1])});
  const torch::jit::Stack results =
      ProviderCall(kFlashKvcache)
          .Set("q", q)
          .Set("k_cache", Borrow(args.k_cache))
          .Set("v_cache", Borrow(args.v_cache))
          .Set("k", rows(args.k))
          .Set("v", rows(args.v))
          .Read("rotary_cos", args.rotary_cos)
          .Read("rotary_sin", args.rotary_sin)
          .Set("cache_seqlens", LengthsOf(args, q))
          .Set("cache_batch_idx", BorrowInt32(args.cache_batch_idx))
          .Set("cache_leftpad", BorrowInt32(args.cache_leftpad))
          .Set("block_table", BorrowInt32(args.block_table))
          .Set("softmax_scale", scale)
          .Set("causal", args.causal)
          .Set("window_size", window)
          .Set("softcap", std::max(args.softcap, 0.0))
          .Set("rotary_interleaved", args.rotary_interleaved)
          .Read("alibi_slopes", args.alibi_slopes)
          .Set("num_splits", std::clamp<std::int64_t>(args.num_splits, 0, 128))
          .Run();
  Store(results.at(0).toTensor(), args.out);
  if (args.softmax_lse) Store(results.at(1).toTensor(), *args.softmax_lse);
  return true;
}

bool HasFlashPackage(Device::Type platform) { return HasTorchKernel(kFlashVarlen, platform); }

bool HasKvcacheForwarder(Device::Type platform) {
  return HasFlashPackage(platform) && HasTorchKernel(kFlashKvcache, platform);
}

using attention::Feature;

constexpr Features kPackageFeatures(kHalfFloats, Feature::kPages, Feature::kWindow,
                                    Feature::kSoftcap, Feature::kAlibi, Feature::kLogSumExp);
constexpr Features kCacheFeatures(Feature::kKeyLengths, Feature::kEntryIds, Feature::kLeftPads,
                                  Feature::kAppend, Feature::kRotary);

[[maybe_unused]] const bool kFlashLinked[] = {
    AddKernel<FlashAttnVarlenFunc, LinkedVarlen, HasFlashPackage>(kLinkedSlot, kFlashVarlen,
                                                                  kPackageFeatures),
    AddKernel<FlashAttnWithKvcache, LinkedKvcache, HasKvcacheForwarder>(
        kLinkedSlot, kFlashKvcache, Features(kPackageFeatures, kCacheFeatures)),
};

}  // namespace
}  // namespace infini::ops::torch_backend
