// A norm with a quantized output: in one kernel where a 16-bit row fits the registers, and
// otherwise as its two halves, with scratch memory between them.

#include "gpu/base/scratch.h"
#include "gpu/norm/launch.cuh"
#include "primitives/elementwise/quantize_rows.h"

namespace infini::ops::gpu::norm {
namespace {

bool NormalizeAndQuantize(const Context& context, const Op::Args& args) {
  if (!HasAlignedInputs(args) || !HasAlignedRows(args.out, kQuantizedVectorSize)) return false;
  const Plan<kQuantizedVectorSize> plan(context, args);
  const bool splits_groups = args.quantization->quantizer.granularity == Granularity::kGroup &&
                             plan.shape.block.x < kVectorsPerScaleGroup;
  if (!plan.fits || splits_groups) return false;
  DispatchHalfFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (args.residual != nullptr) {
      LaunchFitting<T, Form::kResidual, true>(context, args, plan);
    } else {
      LaunchFitting<T, Form::kPlain, true>(context, args, plan);
    }
  });
  return true;
}

bool NormalizeThenQuantize(const Context& context, const Op::Args& args) {
  const Tensor& input = args.input;
  const Scratch scratch(context, input.numel() * input.element_size());
  const Tensor rounded(scratch.data(), input.shape(), input.dtype(), context.device);
  Run<NormalizeRows>(
      context, {input, args.residual, args.weight, args.eps, rounded, args.sum, args.weight_bias});
  Run<QuantizeRows>(context, {rounded, rounded, nullptr, *args.quantization, args.out});
  return true;
}

INFINI_OPS_GPU_KERNEL(NormalizeRows, NormalizeAndQuantize, Level::kPortable,
                      Features(kHalfFloats, kQuantizedNorms, Op::Feature::kResidual,
                               Op::Feature::kWeightBias),
                      /*priority=*/1);
INFINI_OPS_GPU_KERNEL(NormalizeRows, NormalizeThenQuantize, Level::kPortable,
                      Features(kFloatNorms, kQuantizedNorms));

}  // namespace
}  // namespace infini::ops::gpu::norm
