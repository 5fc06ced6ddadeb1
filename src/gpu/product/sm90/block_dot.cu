// `linear` with so few results that a block can own each, as a router's at one token. Tensor cores
// would leave it to a few multiprocessors. The threads share the sum, and add their parts in a
// fixed order.

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/layout.h"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 2;  // Of each factor.
constexpr int kMostDepth = 16384;
// On an H100, tensor cores are as fast from about twice this many.
constexpr int kMostResultsPerMultiprocessor = 4;

template <typename T>
__global__ void __launch_bounds__(kThreads) BlockDotKernel(const Product::Args args) {
  constexpr int kSize = kVectorSize<T>, kStep = kThreads * kSize;
  using Vec = Vector<T, kSize>;
  __shared__ BlockReduceStorage<float> storage;
  const Place place{0, blockIdx.y, blockIdx.x};
  const T* const input = args.a.At<const T>(0, place.row, 0);
  const T* const weight = args.b.At<const T>(0, 0, place.column);
  const int k = static_cast<int>(args.k), own = static_cast<int>(threadIdx.x) * kSize;
  AllowNextKernel();
#pragma unroll 1
  for (int depth = own; depth < k && place.row == 0; depth += kStep) Prefetch(weight + depth);
  WaitForPreviousKernel();

  float sum = 0;
#pragma unroll 1
  for (int first = own; first < k; first += kLoadsInFlight * kStep) {
    Vec inputs[kLoadsInFlight] = {}, weights[kLoadsInFlight] = {};
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int depth = first + load * kStep;
      if (depth >= k) continue;
      inputs[load] = Vec::Load(input + depth);
      weights[load] = Vec::Load(weight + depth);
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      float x[kSize], w[kSize], part = 0;
      inputs[load].ToFloats(x);
      weights[load].ToFloats(w);
#pragma unroll
      for (int i = 0; i < kSize; ++i) part = fmaf(x[i], w[i], part);
      sum += part;
    }
  }
  sum = BlockReduce(sum, 0.0F, Sum{}, storage);
  if (threadIdx.x == 0) StoreSum<T>(args, place, sum);
}

bool BlockDotProduct(const Context& context, const Product::Args& args) {
  const int most_results = kMostResultsPerMultiprocessor * FactsOf(context).multiprocessors;
  if (args.m > kFewRows || args.m * args.n > most_results || args.k > kMostDepth ||
      !IsVectorLinear(args)) {
    return false;
  }
  const dim3 grid(static_cast<unsigned>(args.n), static_cast<unsigned>(args.m));
  DispatchHalfFloat(args.dtype, [&](auto zero) {
    Launch(context, BlockDotKernel<decltype(zero)>, {grid, kThreads}, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(Product, BlockDotProduct, Level::kSm90,
                      Features(kHalfFloats, Product::Feature::kFloat32Output), /*priority=*/7);

}  // namespace
}  // namespace infini::ops::gpu
