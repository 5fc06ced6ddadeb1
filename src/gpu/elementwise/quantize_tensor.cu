// One dynamic scale for a whole tensor. Each block finds the largest magnitude of its share, one
// block turns those into the scale, and the call goes on as a static one.

#include <algorithm>

#include "gpu/base/scratch.h"
#include "gpu/elementwise/map_elements.cuh"
#include "gpu/elementwise/quantize.cuh"
#include "primitives/elementwise/quantize_rows.h"

namespace infini::ops::gpu {
namespace {

template <typename T, int kSize>
__global__ void __launch_bounds__(kItemThreads)
    MeasureKernel(const T* input, const StridedSpace<3> space, float* of_block) {
  AllowNextKernel();
  WaitForPreviousKernel();
  float amax = 0;
  const std::int64_t step = std::int64_t{gridDim.x} * kItemThreads * kSize;
#pragma unroll 1
  for (std::int64_t i = (blockIdx.x * kItemThreads + threadIdx.x) * kSize; i < space.count;
       i += step) {
    const auto values = Vector<T, kSize>::Load(input + space[i][kInputElement]);
    amax = fmaxf(amax, LargestFinite(&values, 1));
  }
  amax = LargestInRow(amax);
  if (threadIdx.x == 0) of_block[blockIdx.x] = amax;
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    TensorScaleKernel(const float* of_block, unsigned blocks, const Quantizer quantizer,
                      float* scale) {
  AllowNextKernel();
  WaitForPreviousKernel();
  const float amax = LargestInRow(threadIdx.x < blocks ? of_block[threadIdx.x] : 0);
  if (threadIdx.x == 0) *scale = quantizer.ScaleFor(amax, quantizer.LoadBound());
}

bool MeasureThenQuantize(const Context& context, const QuantizeRows::Args& args) {
  const StridedSpace<3> space = ElementSpace(args.input, args.input, args.input);
  const std::int64_t size = kVectorBytes / args.input.element_size();
  const bool has_vectors =
      space.dimensions[0].size % size == 0 && HasVectors(space, kOutElement, args.input, size);
  const auto wanted = CeilDiv<std::int64_t>(space.count / (has_vectors ? size : 1), kItemThreads);
  const unsigned blocks = GridFor(std::min<std::int64_t>(wanted, kMaxBlockThreads));
  const Scratch of_block(context, blocks * sizeof(float));
  DispatchFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    Launch(context, has_vectors ? MeasureKernel<T, kVectorSize<T>> : MeasureKernel<T, 1>,
           {blocks, kItemThreads}, DataAs<T>(args.input), space, of_block.data<float>());
  });
  Launch(context, TensorScaleKernel, {1, RoundUp<unsigned>(blocks, kWarpSize)},
         of_block.data<float>(), blocks, args.quantization.quantizer,
         DataAs<float>(args.quantization.scales));
  Run<QuantizeRows>(context,
                    {args.input, args.up, nullptr, args.quantization.AsStatic(), args.out});
  return true;
}

INFINI_OPS_GPU_KERNEL(QuantizeRows, MeasureThenQuantize, Level::kPortable,
                      Features(kFloats, kQuantizedTypes, QuantizeRows::Feature::kWholeTensorAmax));

}  // namespace
}  // namespace infini::ops::gpu
