// The Hopper prefill kernel for fp16 and bf16 with any other option.

#include "gpu/attention/sm90/prefill/half_floats.cuh"

namespace infini::ops::gpu::prefill {
namespace {

bool HopperScoredPrefillAttention(const Context& context, const Attention::Args& args) {
  return LaunchHopper(context, args, HalfFloatVariant</*kScored=*/true>(args));
}

INFINI_OPS_GPU_KERNEL(Attention, HopperScoredPrefillAttention, Level::kSm90,
                      Features(kHalfFloats, attention::kAddressing, attention::kScoring,
                               Attention::Feature::kMask, attention::kFinishing));

}  // namespace
}  // namespace infini::ops::gpu::prefill
