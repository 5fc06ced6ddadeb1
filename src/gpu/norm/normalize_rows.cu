#include "gpu/norm/launch.cuh"

namespace infini::ops::gpu::norm {
namespace {

template <typename T, int kSize, Form kForm>
void LaunchForm(const Context& context, const Op::Args& args) {
  const Plan<kSize> plan(context, args);
  if constexpr (kSize > 1) {
    if (plan.fits) return LaunchFitting<T, kForm, false>(context, args, plan);
  }
  Launch(context, NormalizeRowsKernel<T, kSize, kForm, false, kUsuallyHeld<kSize>, false>,
         plan.shape, ProblemOf<T, false>(args, plan.rows, kSize));
}

template <typename T, int kSize>
void LaunchRows(const Context& context, const Op::Args& args) {
  switch (args.form()) {
    case Form::kPlain:
      return LaunchForm<T, kSize, Form::kPlain>(context, args);
    case Form::kResidual:
      return LaunchForm<T, kSize, Form::kResidual>(context, args);
    case Form::kGated:
      return LaunchForm<T, kSize, Form::kGated>(context, args);
    case Form::kCentered:
      return LaunchForm<T, kSize, Form::kCentered>(context, args);
  }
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

INFINI_OPS_GPU_KERNEL(NormalizeRows, NormalizeRowsInRegisters, Level::kPortable,
                      Features(kFloatNorms, kGatedNorms, kCenteredNorms),
                      /*priority=*/2);

}  // namespace
}  // namespace infini::ops::gpu::norm
