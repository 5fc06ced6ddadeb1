#include "gpu/cache/rotate_heads.cuh"

namespace infini::ops::gpu {
namespace {

template <typename T, int kSize>
__global__ void __launch_bounds__(kItemThreads)
    RotateKernel(const Rotation<T, kSize> rotation, const Divisor token_items, const Divisor steps,
                 const std::int64_t items) {
  ForEachPlannedItem(items, [&](std::int64_t item) {
    const std::int64_t in_token = token_items.Split(item);
    const std::int64_t step = steps.Split(item);
    const auto share = rotation.Plan(item, step, in_token);
    return [&rotation, share] { rotation.Turn(share, [](auto&&... /*turned*/) {}); };
  });
}

template <typename T, int kSize>
void LaunchRotation(const Context& context, const RotateHeads::Args& args) {
  const Rotation<T, kSize> rotation(context, args);
  const std::int64_t steps = Dim(args.query, 1);
  const std::int64_t items = Dim(args.query, 0) * steps * rotation.items_per_token();
  Launch(context, RotateKernel<T, kSize>, ShapeForItems(items), rotation,
         Divisor(rotation.items_per_token()), Divisor(steps), items);
}

bool RotateHeadsByGroup(const Context& context, const RotateHeads::Args& args) {
  DispatchFloat(args.query.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (HasVectors(args)) return LaunchRotation<T, kVectorSize<T>>(context, args);
    LaunchRotation<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(RotateHeads, RotateHeadsByGroup, Level::kPortable, kPlainRotations);

}  // namespace
}  // namespace infini::ops::gpu
