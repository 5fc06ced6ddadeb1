// The Hopper prefill kernel for fp16 and bf16 with a positive scale, and perhaps sinks.

#include "gpu/attention/sm80/tile/accepts.h"
#include "gpu/attention/sm90/prefill/half_floats.cuh"

namespace infini::ops::gpu::prefill {
namespace {

bool HopperPrefillAttention(const Context& context, const Attention::Args& args) {
  return IsPlain(args) && LaunchHopper(context, args, HalfFloatVariant</*kScored=*/false>(args));
}

INFINI_OPS_GPU_KERNEL(Attention, HopperPrefillAttention, Level::kSm90,
                      Features(kHalfFloats, attention::kAddressing, attention::kFinishing),
                      /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu::prefill
