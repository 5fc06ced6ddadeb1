// Copies, casts and fills. The common ones run on the element-wise engine, and one more kernel
// takes any two dtypes.

#include "gpu/elementwise/map_elements.cuh"
#include "primitives/elementwise/any_element.h"

namespace infini::ops::gpu {
namespace {

struct Identity {
  static constexpr int kInputs = 1;
  template <typename T>
  __device__ __forceinline__ T operator()(T x, T /*unused*/) const {
    return x;
  }
};

template <typename T>
struct Constant {
  static constexpr int kInputs = 0;
  __device__ __forceinline__ T operator()(T /*unused*/, T /*unused*/) const { return value; }
  T value;
};

template <typename Number>
__global__ void __launch_bounds__(kItemThreads)
    ConvertAnyKernel(void* out, const DataType to, const void* input, const DataType from,
                     const StridedSpace<3> space) {
  ForEachItem(space.count, [&](std::int64_t item) {
    const Offsets<3> offsets = space[item];
    StoreElement(out, to, offsets[kOutElement],
                 LoadElement<Number>(input, from, offsets[kInputElement]));
  });
}

// A complex number is aligned only to its parts, each of which is a `Word`.
template <typename Word>
__global__ void __launch_bounds__(kItemThreads)
    FillComplexKernel(Word* out, const Word real, const Word imag, const StridedSpace<3> space) {
  ForEachItem(space.count, [&](std::int64_t item) {
    Word* const parts = out + 2 * space[item][kOutElement];
    parts[0] = real;
    parts[1] = imag;
  });
}

bool HoldsDoubles(const Tensor& tensor) {
  return tensor.dtype() == DataType::kFloat64 || tensor.dtype() == DataType::kComplex128;
}

bool ConvertElementsByThread(const Context& context, const ConvertElements::Args& args) {
  const Tensor &input = args.input, &out = args.out;
  const auto map = [&](auto input_zero, auto out_zero) {
    LaunchMap<decltype(input_zero), decltype(out_zero)>(context, out, input, input, Identity{});
  };
  // A complex number is aligned only to its parts, so it cannot move as one word.
  if (input.dtype() == out.dtype() && !IsComplex(out.dtype())) {
    DispatchSize(out.element_size(), [&](auto zero) { map(zero, zero); });
  } else if (IsComputedInFloat(input.dtype()) && IsComputedInFloat(out.dtype())) {
    DispatchFloat(input.dtype(), [&](auto from) {
      DispatchFloat(out.dtype(), [&](auto to) {
        if constexpr (!std::is_same_v<decltype(from), decltype(to)>) map(from, to);
      });
    });
  } else {
    const StridedSpace<3> space = ElementSpace(out, input, input);
    const bool is_wide = HoldsDoubles(input) || HoldsDoubles(out);
    Launch(context, is_wide ? ConvertAnyKernel<Scalar> : ConvertAnyKernel<NarrowScalar>,
           ShapeForItems(space.count), out.data(), out.dtype(), input.data(), input.dtype(), space);
  }
  return true;
}

INFINI_OPS_GPU_KERNEL(ConvertElements, ConvertElementsByThread, Level::kPortable, kElementTypes);

bool FillElementsByThread(const Context& context, const FillElements::Args& args) {
  const Tensor& out = args.out;
  if (IsComplex(out.dtype())) {
    const StridedSpace<3> space = ElementSpace(out, out, out);
    const auto fill = [&](auto zero) {
      using Word = decltype(zero);
      Word parts[2];
      memcpy(parts, ElementBytes(args.value, out.dtype()).bytes, sizeof(parts));
      Launch(context, FillComplexKernel<Word>, ShapeForItems(space.count),
             static_cast<Word*>(out.data()), parts[0], parts[1], space);
    };
    if (HoldsDoubles(out)) {
      fill(std::uint64_t{});
    } else {
      fill(std::uint32_t{});
    }
    return true;
  }
  DispatchSize(out.element_size(), [&](auto zero) {
    using T = decltype(zero);
    Constant<T> constant{};
    memcpy(&constant.value, ElementBytes(args.value, out.dtype()).bytes, sizeof(T));
    LaunchMap<T, T>(context, out, out, out, constant);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(FillElements, FillElementsByThread, Level::kPortable, kElementTypes);

}  // namespace
}  // namespace infini::ops::gpu
