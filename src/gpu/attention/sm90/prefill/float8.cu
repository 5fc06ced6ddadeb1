// The Hopper prefill kernel for fp8 caches. One instantiation serves fp16 and bf16.

#include <algorithm>

#include "gpu/attention/sm90/prefill/kernel.cuh"

namespace infini::ops::gpu::prefill {
namespace {

template <int kDim, int kKeys, int kRingStages>
struct Float8Shape {
  static constexpr int kHeadDim = kDim, kValueDim = kDim;
  static constexpr int kConsumers = 2, kBlockKeys = kKeys, kStages = kRingStages;
  static constexpr bool kQueriesInRegisters = kDim <= 128;
};

// The rings are as deep as shared memory allows.
HopperVariant Float8Variant(const Attention::Args& args) {
  const int dim = std::max(args.head_dim, args.value_dim);
  if (args.HasFloat8Queries()) {
    if (dim <= 128) return VariantOf<Float8Inputs<3>, Float8Shape<128, 128, 3>>();
    return VariantOf<Float8Inputs<2>, Float8Shape<256, 80, 2>>();
  }
  if (dim <= 64) return VariantOf<Float8Cache<3>, Float8Shape<64, 128, 3>>();
  if (dim <= 128) return VariantOf<Float8Cache<2>, Float8Shape<128, 128, 2>>();
  return VariantOf<Float8Cache<1>, Float8Shape<256, 64, 2>>();
}

bool HopperFloat8PrefillAttention(const Context& context, const Attention::Args& args) {
  if (args.kv_dtype == args.dtype || args.q_dtype == DataType::kFloat8E5M2) return false;
  return LaunchHopper(context, args, Float8Variant(args));
}

INFINI_OPS_GPU_KERNEL(Attention, HopperFloat8PrefillAttention, Level::kSm90,
                      Features(kHalfFloats, kFloat8s, attention::kAddressing, attention::kScoring,
                               attention::kFinishing, Attention::Feature::kFloat8Queries),
                      /*priority=*/5);

}  // namespace
}  // namespace infini::ops::gpu::prefill
