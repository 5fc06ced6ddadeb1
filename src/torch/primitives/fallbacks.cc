// Slot 1 of the operators that lower to a primitive which the platform lacks.

#include <cstdlib>

#include "core/kernel_table.h"
#include "infini/ops/flash_attn_varlen_func.h"
#include "infini/ops/flash_attn_with_kvcache.h"
#include "infini/ops/reshape_and_cache_flash.h"
#include "infini/ops/rotary_embedding_and_cache.h"
#include "primitives/attention/operator_features.h"
#include "torch/primitives/primitives.h"
#include "torch/slots.h"

namespace infini::ops::torch_backend {
namespace {

// The variable offers the slot everywhere, which is how it is tested without such a platform.
template <typename Primitive>
bool IsMissing(Device::Type platform) {
  return !KernelTableOf(Primitive::kName).HasNative(platform) ||
         std::getenv("INFINI_OPS_TORCH_FALLBACKS") != nullptr;
}

template <typename Op>
bool LowerInSlot(const Context& context, const typename Op::Args& args) {
  Context in_slot = context;
  in_slot.slot = kHandWrittenSlot;
  Op::Lower(in_slot, args);
  return true;
}

using attention::Feature;

// Masks and `kTopLeft` come only from `scaled_dot_product_attention`, which has a slot of its own.
constexpr Features kAttends(kFloats, kFloat8s, Feature::kRaggedQueries, Feature::kKeyOffsets,
                            Feature::kKeyLengths, Feature::kEntryIds, Feature::kLeftPads,
                            Feature::kPages, Feature::kWindow, Feature::kSoftcap, Feature::kAlibi,
                            Feature::kSinks, Feature::kLogSumExp);
constexpr Features kAppends(kAttends, Feature::kAppend, Feature::kRotary);
constexpr Features kPads(kAttends, Feature::kPaddedQueries);

bool LowerVarlen(const Context& context, const FlashAttnVarlenFunc::Args& args) {
  // With no slot named, slot 8 comes next and may have a fused kernel.
  if (!context.slot && !args.block_table && !args.alibi_slopes && !args.seqused_k) return false;
  return LowerInSlot<FlashAttnVarlenFunc>(context, args);
}

template <typename Op, auto kKernel, typename Primitive = Op>
bool AddFallback(std::string_view name, Features supported) noexcept {
  return AddKernel<Op, kKernel, IsMissing<Primitive>>(kHandWrittenSlot, name, supported);
}

[[maybe_unused]] const bool kFallbacksAdded[] = {
    AddFallback<RotateHeads, TorchRotateHeads>("TorchRotateHeads", kAllRotations),
    AddFallback<WriteCache, TorchWriteCache>("TorchWriteCache",
                                             Features(kSlotWrites, WriteCache::Feature::kAppend)),
    AddFallback<Attention, TorchAttend>("TorchAttend", kAttends),
    AddFallback<CacheAppend, TorchAppendAndAttend>("TorchAppendAndAttend", kAppends),
    AddFallback<AttentionPadding, TorchFinishPadding>("TorchFinishPadding", kPads),
    AddFallback<FlashAttnVarlenFunc, LowerVarlen, Attention>("Lowered", kPads),
    AddFallback<FlashAttnWithKvcache, LowerInSlot<FlashAttnWithKvcache>, Attention>("Lowered",
                                                                                    kAppends),
    AddFallback<ReshapeAndCacheFlash, LowerInSlot<ReshapeAndCacheFlash>, WriteCache>("Lowered",
                                                                                     kSlotWrites),
    AddFallback<RotaryEmbeddingAndCache, LowerInSlot<RotaryEmbeddingAndCache>, WriteCache>(
        "Lowered", Features(kAllRotations, kSlotWrites)),
};

}  // namespace
}  // namespace infini::ops::torch_backend
