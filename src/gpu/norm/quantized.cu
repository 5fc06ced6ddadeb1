// A norm with a quantized output: in one kernel where a 16-bit row fits the registers, and
// otherwise as its two halves, with scratch memory between them.

#include "gpu/base/scratch.h"
#include "gpu/norm/launch.cuh"
#include "primitives/elementwise/quantize_rows.h"

namespace infini::ops::gpu::norm {
namespace {

using QuantizedPlan = Plan<kQuantizedVectorSize>;

// How far ahead of its own loads a folded kernel prefetches, for each multiprocessor: 4 MiB on an
// H100. Three times as far loses a tenth of the speed.
constexpr std::int64_t kPrefetchedBytes = 32 << 10;

// Without a residual there are only three bytes to move for each element, and two vectors a thread
// leave too few in flight. On an H100, folding takes 8192 rows of 14336 from 60% of the copy
// ceiling to 92%, and prefetching to 100%. A small call is quicker with neither.
template <typename T>
bool LaunchFolded(const Context& context, const Op::Args& args, const QuantizedPlan& plan) {
  const int group_size = static_cast<int>(plan.shape.block.x);
  const auto rows_ahead = CeilDiv<std::int64_t>(kPrefetchedBytes * FactsOf(context).multiprocessors,
                                                Dim(args.input, -1) * std::int64_t{sizeof(T)});
  if (args.residual != nullptr || group_size <= kWarpSize || plan.rows.rank > 1 ||
      plan.rows.count <= 2 * rows_ahead) {
    return false;
  }
  auto problem = ProblemOf<T, true>(args, plan.rows, kQuantizedVectorSize);
  problem.group_size = group_size;
  problem.rows_ahead = static_cast<std::uint32_t>(rows_ahead);
  problem.elements_ahead = rows_ahead * plan.rows.dimensions[0].strides[Op::kInput];
  const dim3 block = BlockForRows(context, plan.rows.count, RoundUp(group_size / 2, kWarpSize));
  Launch(context,
         plan.holds_three ? NormalizeRowsKernel<T, kQuantizedVectorSize, false, true, 3, true, 2>
                          : NormalizeRowsKernel<T, kQuantizedVectorSize, false, true, 2, true, 2>,
         {GridFor(CeilDiv<std::int64_t>(plan.rows.count, block.y)), block}, problem);
  return true;
}

bool NormalizeAndQuantize(const Context& context, const Op::Args& args) {
  if (!HasAlignedInputs(args) || !HasAlignedRows(args.out, kQuantizedVectorSize)) return false;
  const QuantizedPlan plan(context, args);
  const bool splits_groups = args.quantization->quantizer.granularity == Granularity::kGroup &&
                             plan.shape.block.x < kVectorsPerScaleGroup;
  if (!plan.fits || splits_groups) return false;
  DispatchHalfFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (!LaunchFolded<T>(context, args, plan)) LaunchFitting<T, true>(context, args, plan);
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
