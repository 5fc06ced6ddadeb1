#include "gpu/elementwise/map_elements.cuh"

#include "gpu/base/fast_math.cuh"
#include "primitives/elementwise/element_functions.h"

namespace infini::ops::gpu {
namespace {

struct NarrowSigmoid {
  static constexpr int kInputs = 1;
  __device__ __forceinline__ float operator()(float x, float /*unused*/) const {
    return FastSigmoid(x);
  }
};

bool MapElementsByThread(const Context& context, const MapElements::Args& args) {
  const auto map = [&](auto zero, auto function) {
    using T = decltype(zero);
    LaunchMap<T, T>(context, args.out, args.input, args.other, function);
  };
  switch (args.out.dtype()) {
    case DataType::kFloat16:
      element::DispatchOnFloats<Half, float, NarrowSigmoid>(args, map);
      break;
    case DataType::kBFloat16:
      element::DispatchOnFloats<BFloat16, float, NarrowSigmoid>(args, map);
      break;
    case DataType::kFloat32:
      element::DispatchOnFloats<float, float>(args, map);
      break;
    case DataType::kFloat64:
      element::DispatchOnFloats<double, double>(args, map);
      break;
    default:
      element::DispatchOnIntegers(args, map);
  }
  return true;
}

INFINI_OPS_GPU_KERNEL(MapElements, MapElementsByThread, Level::kPortable, Features());

}  // namespace
}  // namespace infini::ops::gpu
