#include "gpu/softmax.cuh"

#include <type_traits>

namespace infini::ops::gpu {
namespace {

bool SoftmaxInRegisters(const Context& context, const RowSoftmax::Args& args) {
  if (args.dtype == DataType::kFloat64 || args.width > kMaxBlockThreads * kWideShare) return false;
  const int width = static_cast<int>(args.width);
  if (width > kWarpSize * kNarrowShare) {
    const int threads = RoundUp(CeilDiv(width, kWideShare), kWarpSize);
    LaunchSoftmaxInRegisters<kWideShare, SoloTeam>(context, args,
                                                   {GridFor(args.rows.count), threads});
    return true;
  }
  constexpr int kThreads = 128;
  int lanes = 1;
  while (lanes * kNarrowShare < width) lanes *= 2;
  const unsigned blocks = GridFor(CeilDiv<std::int64_t>(args.rows.count, kThreads / lanes));
  LaunchSoftmaxInRegisters<kNarrowShare, SoloTeam>(context, args, {blocks, kThreads}, lanes);
  return true;
}

INFINI_OPS_GPU_KERNEL(RowSoftmax, SoftmaxInRegisters, Level::kPortable, 1);

// A block reads its row three times, the later ones from cache.
template <typename T>
__global__ void __launch_bounds__(kMaxBlockThreads)
    SoftmaxInPassesKernel(const RowSoftmax::Args args) {
  constexpr bool kIsDouble = std::is_same_v<T, double>;
  using Real = std::conditional_t<kIsDouble, double, float>;
  __shared__ BlockReduceStorage<Real> maxima;
  __shared__ BlockReduceStorage<double> sums;
  const Real sign = args.Sign();
  const Real factor = kIsDouble && args.scale != 0 ? args.scale * sign : args.Factor();
  AllowNextKernel();
  WaitForPreviousKernel();

  for (std::int64_t row = blockIdx.x; row < args.rows.count; row += gridDim.x) {
    const Offsets<2> offsets = args.rows[row];
    const T* input = static_cast<const T*>(args.input) + offsets[0];
    T* out = static_cast<T*>(args.out) + offsets[1];
    const std::int64_t visible = args.VisibleColumns(row);
    const auto load = [&](std::int64_t i) -> Real {
      if constexpr (kIsDouble) {
        return input[i * args.input_stride] * sign;
      } else {
        return ToFloat(input[i * args.input_stride]) * sign;
      }
    };

    Real maximum = -HUGE_VALF;
    for (std::int64_t i = threadIdx.x; i < visible; i += blockDim.x) {
      maximum = fmax(maximum, load(i));
    }
    maximum = BlockReduce(maximum, maximum, Max{}, maxima);
    double sum = 0;
    for (std::int64_t i = threadIdx.x; i < visible; i += blockDim.x) {
      sum += exp((load(i) - maximum) * factor);
    }
    const auto scale = static_cast<Real>(1 / BlockReduce(sum, 0.0, Sum{}, sums));
    for (std::int64_t i = threadIdx.x; i < args.width; i += blockDim.x) {
      const Real probability = i < visible ? exp((load(i) - maximum) * factor) * scale : 0;
      if constexpr (kIsDouble) {
        out[i * args.out_stride] = probability;
      } else {
        out[i * args.out_stride] = FromFloat<T>(probability);
      }
    }
  }
}

bool SoftmaxInPasses(const Context& context, const RowSoftmax::Args& args) {
  const auto kernel =
      args.dtype == DataType::kFloat64
          ? SoftmaxInPassesKernel<double>
          : DispatchFloat(args.dtype, [](auto x) { return SoftmaxInPassesKernel<decltype(x)>; });
  const std::int64_t wanted =
      RoundUp<std::int64_t>(CeilDiv<std::int64_t>(args.width, 8), kWarpSize);
  const auto threads = static_cast<unsigned>(wanted < kMaxBlockThreads ? wanted : kMaxBlockThreads);
  Launch(context, kernel, {GridFor(args.rows.count), threads}, args);
  return true;
}

INFINI_OPS_GPU_KERNEL(RowSoftmax, SoftmaxInPasses, Level::kPortable);

}  // namespace
}  // namespace infini::ops::gpu
