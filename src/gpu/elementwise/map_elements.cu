#include "gpu/elementwise/map_elements.cuh"

#include "gpu/elementwise/activation.cuh"
#include "primitives/elementwise/element_functions.h"

namespace infini::ops::gpu {
namespace {

auto Launcher(const Context& context, const MapElements::Args& args) {
  return [&](auto zero, auto function) {
    using T = decltype(zero);
    LaunchMap<T, T>(context, args.out, args.input, args.other, function);
  };
}

bool MapFloats(const Context& context, const MapElements::Args& args) {
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    using T = decltype(zero);
    element::DispatchOnFloats<T, SigmoidFor<T>>(args, Launcher(context, args));
  });
  return true;
}

bool MapDoubles(const Context& context, const MapElements::Args& args) {
  element::DispatchOnFloats<double>(args, Launcher(context, args));
  return true;
}

bool MapIntegers(const Context& context, const MapElements::Args& args) {
  element::DispatchIntegerArithmetic(args, Launcher(context, args));
  return true;
}

bool RectifyIntegers(const Context& context, const MapElements::Args& args) {
  element::DispatchIntegerRelu(args, Launcher(context, args));
  return true;
}

INFINI_OPS_GPU_KERNEL(MapElements, MapFloats, Level::kPortable, element::kFloatMaps,
                      /*priority=*/3);
INFINI_OPS_GPU_KERNEL(MapElements, MapDoubles, Level::kPortable, element::kDoubleMaps,
                      /*priority=*/2);
INFINI_OPS_GPU_KERNEL(MapElements, MapIntegers, Level::kPortable, element::kIntegerArithmetic,
                      /*priority=*/1);
INFINI_OPS_GPU_KERNEL(MapElements, RectifyIntegers, Level::kPortable, element::kIntegerRelu);

}  // namespace
}  // namespace infini::ops::gpu
