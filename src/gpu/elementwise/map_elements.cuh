#pragma once

// The GPU's element-wise engine. A thread maps one 16-byte vector where the layout allows, and
// otherwise one element.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/base/items.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops::gpu {

// About the blocks that can start while the previous kernel runs. Later ones gain nothing from a
// prefetch: with it, a large `add` took 50.1 µs on an H200 instead of 46.7.
inline constexpr unsigned kEarlyBlocks = 1024;

template <typename In, typename Out>
struct ElementProblem {
  Out* out;
  const In* inputs[2];
  std::int64_t first;  // The position of item 0.
  std::int64_t items;
  StridedSpace<3> space;
};

template <typename T>
inline constexpr bool kIsNarrowFloat = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

template <typename T>
__device__ __forceinline__ auto Widen(T value) {
  if constexpr (kIsNarrowFloat<T>) {
    return ToFloat(value);
  } else {
    return value;
  }
}

template <typename T, int kSize>
__device__ __forceinline__ Vector<T, kSize> LoadOrRepeat(const T* address, std::int64_t stride) {
  if (kSize == 1 || stride != 0) return Vector<T, kSize>::Load(address);
  const T value = *address;
  return Vector<T, kSize>::Generate([&](int /*i*/) { return value; });
}

// `Function` has `kInputs`, and is called with two values however many it uses.
template <typename In, typename Out, int kSize, typename Function>
__global__ void __launch_bounds__(kItemThreads)
    MapKernel(const ElementProblem<In, Out> problem, const Function function) {
  ForEachPlannedItem(problem.items, [&](std::int64_t item) {
    const Offsets<3> offsets = problem.space[problem.first + item * kSize];
#pragma unroll
    for (int i = 0; i < Function::kInputs; ++i) {
      if (blockIdx.x < kEarlyBlocks) Prefetch(problem.inputs[i] + offsets[kInputElement + i]);
    }
    return [&, offsets] {
      Vector<In, kSize> x[2] = {};
#pragma unroll
      for (int i = 0; i < Function::kInputs; ++i) {
        x[i] = LoadOrRepeat<In, kSize>(problem.inputs[i] + offsets[kInputElement + i],
                                       problem.space.dimensions[0].strides[kInputElement + i]);
      }
      const auto result = [&](int i) { return function(Widen(x[0][i]), Widen(x[1][i])); };
      Vector<Out, kSize>::Generate(result).Store(problem.out + offsets[kOutElement]);
    };
  });
}

// Whether a run of `size` elements from any multiple of `size` on is an aligned vector, or one
// element repeated.
inline bool HasVectors(const StridedSpace<3>& space, ElementOperand operand, const Tensor& tensor,
                       std::int64_t size) {
  const std::int64_t stride = space.dimensions[0].strides[operand];
  if (stride != 1) return stride == 0 && operand != kOutElement;
  for (int dim = 1; dim < space.rank; ++dim) {
    if (space.dimensions[dim].strides[operand] % size != 0) return false;
  }
  return reinterpret_cast<std::uintptr_t>(tensor.data()) % (size * tensor.element_size()) == 0;
}

template <typename In, typename Out, typename Function>
void LaunchMap(const Context& context, const Tensor& out, const Tensor& input, const Tensor& other,
               const Function& function) {
  ElementProblem<In, Out> problem{DataAs<Out>(out),
                                  {DataAs<In>(input), DataAs<In>(other)},
                                  0,
                                  0,
                                  ElementSpace(out, input, other)};
  const StridedSpace<3>& space = problem.space;
  // 8-byte elements come close to the memory's speed one at a time.
  constexpr int kSize = std::min(kVectorSize<In>, kVectorSize<Out>);
  if constexpr (kSize > 2) {
    // Below this size, a second launch for the last few elements costs more than vectors save.
    constexpr std::int64_t kWorthTwoLaunches = 1 << 19;
    const bool is_divisible = space.dimensions[0].size % kSize == 0;
    if ((is_divisible || (space.rank == 1 && space.count >= kWorthTwoLaunches)) &&
        HasVectors(space, kOutElement, out, kSize) &&
        HasVectors(space, kInputElement, input, kSize) &&
        HasVectors(space, kOtherElement, other, kSize)) {
      problem.items = space.count / kSize;
      Launch(context, MapKernel<In, Out, kSize, Function>, ShapeForItems(problem.items), problem,
             function);
      problem.first = problem.items * kSize;
    }
  }
  problem.items = space.count - problem.first;
  Launch(context, MapKernel<In, Out, 1, Function>, ShapeForItems(problem.items), problem, function);
}

}  // namespace infini::ops::gpu
