#include "gpu/cache/rotate_heads.cuh"

namespace infini::ops::gpu {
namespace {

template <typename T, int kSize, Variation kVariation>
__global__ void __launch_bounds__(kItemThreads, kVariation == Variation::kNone ? 4 : 3)
    RotateKernel(const Rotation<T, kSize, kVariation> rotation, const Divisor token_items,
                 const Divisor steps, const std::int64_t items) {
  ForEachPlannedItem(rotation.Padded(items), [&](std::int64_t thread) {
    std::int64_t item = rotation.ItemOf(thread, items);
    const std::int64_t in_token = token_items.Split(item);
    const std::int64_t step = steps.Split(item);
    const auto share = rotation.Plan(item, step, in_token, thread >= items);
    return [&rotation, share] { rotation.Turn(share, [](auto&&... /*turned*/) {}); };
  });
}

template <typename T, int kSize, Variation kVariation>
void LaunchRotation(const Context& context, const RotateHeads::Args& args) {
  const Rotation<T, kSize, kVariation> rotation(context, args);
  const std::int64_t steps = Dim(args.query, 1);
  const std::int64_t items = Dim(args.query, 0) * steps * rotation.items_per_token();
  Launch(context, RotateKernel<T, kSize, kVariation>, ShapeForItems(rotation.Padded(items)),
         rotation, Divisor(rotation.items_per_token()), Divisor(steps), items);
}

bool RotateHeadsByGroup(const Context& context, const RotateHeads::Args& args) {
  if (args.norms && !FusesNorms(args)) {
    NormalizeHeads(context, *args.norms);
    RotateHeads::Args rest = args;
    rest.norms.reset();
    return RotateHeadsByGroup(context, rest);
  }
  DispatchFloat(args.query.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (!HasVectors(args)) return LaunchRotation<T, 1, Variation::kAny>(context, args);
    DispatchVariation(args, [&](auto variation) {
      LaunchRotation<T, kVectorSize<T>, decltype(variation)::value>(context, args);
    });
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(RotateHeads, RotateHeadsByGroup, Level::kPortable, kAllRotations);

}  // namespace
}  // namespace infini::ops::gpu
