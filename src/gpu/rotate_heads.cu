#include "gpu/rotate_heads.cuh"

namespace infini::ops::gpu {
namespace {

template <typename T, int kSize>
__global__ void __launch_bounds__(kItemThreads)
    RotateKernel(const Rotation<T, kSize> rotation, const Divisor groups, const Divisor heads,
                 const Divisor steps, const std::int64_t items) {
  ForEachItem(items, [&](std::int64_t item) {
    const std::int64_t group = groups.Split(item);
    const std::int64_t head = heads.Split(item);
    const std::int64_t step = steps.Split(item);
    rotation.Turn(item, step, head, group);
  });
}

template <typename T, int kSize>
void LaunchRotation(const Context& context, const RotateHeads::Args& args) {
  const std::int64_t groups = Dim(args.cos, 1) / kSize;
  const std::int64_t heads = Dim(args.query, 2) + Dim(args.key, 2);
  const std::int64_t steps = Dim(args.query, 1);
  const std::int64_t items = Dim(args.query, 0) * steps * heads * groups;
  Launch(context, RotateKernel<T, kSize>, ShapeForItems(items), Rotation<T, kSize>(context, args),
         Divisor(groups), Divisor(heads), Divisor(steps), items);
}

bool RotateHeadsByGroup(const Context& context, const RotateHeads::Args& args) {
  DispatchFloat(args.query.dtype(), [&](auto zero) {
    using T = decltype(zero);
    HasVectors(args) ? LaunchRotation<T, kVectorSize<T>>(context, args)
                     : LaunchRotation<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(RotateHeads, RotateHeadsByGroup, Level::kPortable);

}  // namespace
}  // namespace infini::ops::gpu
