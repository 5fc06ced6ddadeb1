#include "gpu/norm/launch.cuh"

namespace infini::ops::gpu::norm {
namespace {

template <typename T, int kSize>
void LaunchRows(const Context& context, const Op::Args& args) {
  const Plan<kSize> plan(context, args);
  if constexpr (kSize > 1) {
    if (plan.fits) return LaunchFitting<T, false>(context, args, plan);
  }
  LaunchGroups<T, false, kUsuallyHeld<kSize>, false>(context, args, plan);
}

bool NormalizeRowsInRegisters(const Context& context, const Op::Args& args) {
  const bool is_aligned = HasAlignedInputs(args) && HasAlignedRows(args.out, kVectorBytes);
  DispatchFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (is_aligned) return LaunchRows<T, kVectorSize<T>>(context, args);
    LaunchRows<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(NormalizeRows, NormalizeRowsInRegisters, Level::kPortable, kFloatNorms,
                      /*priority=*/2);

}  // namespace
}  // namespace infini::ops::gpu::norm
