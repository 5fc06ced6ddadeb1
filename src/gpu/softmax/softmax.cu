#include "gpu/softmax/softmax.cuh"

#include <type_traits>

namespace infini::ops::gpu {
namespace {

// Rows that fit a warp share a block, since starting one takes longer than such a row.
template <int kValues>
void LaunchWithinWarps(const Context& context, const RowSoftmax::Args& args) {
  constexpr int kThreads = 128;
  int lanes_log2 = 0;
  while (kValues << lanes_log2 < args.width) ++lanes_log2;
  const unsigned blocks = GridFor(CeilDiv<std::int64_t>(args.rows.count, kThreads >> lanes_log2));
  LaunchSoftmaxInRegisters<kValues, false, SingleBlock>(context, args, {blocks, kThreads},
                                                        lanes_log2);
}

bool SoftmaxInRegisters(const Context& context, const RowSoftmax::Args& args) {
  if (args.width > kWidestBlockRow) return false;
  const int width = static_cast<int>(args.width);
  if (width <= kWarpSize * kNarrowShare) {
    LaunchWithinWarps<kNarrowShare>(context, args);
  } else if (width <= kWarpSize * kMiddleShare) {
    LaunchWithinWarps<kMiddleShare>(context, args);
  } else if (width <= kWarpSize * kWideShare) {
    LaunchWithinWarps<kWideShare>(context, args);
  } else {
    const int threads = RoundUp(CeilDiv(width, kWideShare), kWarpSize);
    LaunchSoftmaxInRegisters<kWideShare, true, SingleBlock>(context, args,
                                                            {GridFor(args.rows.count), threads});
  }
  return true;
}

INFINI_OPS_GPU_KERNEL(RowSoftmax, SoftmaxInRegisters, Level::kPortable,
                      Features(kFloats, kScaleAndCausal), /*priority=*/2);

// The result for this thread's row, where thread `t` of the block has row `t % kRows`.
template <int kRows, typename Real, typename Combine>
__device__ Real ReduceRow(Real value, Real identity, Combine combine) {
  if constexpr (kRows == 1) {
    __shared__ BlockReduceStorage<Real> storage;
    return BlockReduce(value, identity, combine, storage);
  } else {
    __shared__ Real of_thread[kMaxBlockThreads];
    of_thread[threadIdx.x] = value;
    __syncthreads();
    value = identity;
    for (unsigned i = threadIdx.x % kRows; i < blockDim.x; i += kRows) {
      value = combine(value, of_thread[i]);
    }
    return value;
  }
}

// For fp64, and for scattered columns. A block reads `kRows` neighbouring rows three times, the
// later ones from cache.
template <typename T, typename Real, int kRows>
__global__ void __launch_bounds__(kMaxBlockThreads)
    SoftmaxInPassesKernel(const RowSoftmax::Args args, const Real sign, const Real factor) {
  constexpr bool kIsDouble = std::is_same_v<T, double>;
  const int first = threadIdx.x / kRows;
  const int step = blockDim.x / kRows;
  AllowNextKernel();
  WaitForPreviousKernel();

  for (std::int64_t first_row = std::int64_t{kRows} * blockIdx.x; first_row < args.rows.count;
       first_row += std::int64_t{kRows} * gridDim.x) {
    const std::int64_t row = first_row + threadIdx.x % kRows;
    const bool exists = row < args.rows.count;
    const Offsets<2> offsets = args.rows[exists ? row : 0];
    const T* input = static_cast<const T*>(args.input) + offsets[0];
    T* out = static_cast<T*>(args.out) + offsets[1];
    const std::int64_t visible = exists ? args.VisibleColumns(row) : 0;
    const auto load = [&](std::int64_t i) -> Real {
      if constexpr (kIsDouble) {
        return input[i * args.input_stride] * sign;
      } else {
        return ToFloat(input[i * args.input_stride]) * sign;
      }
    };

    Real maximum = -HUGE_VALF;
#pragma unroll 4
    for (std::int64_t i = first; i < visible; i += step) maximum = fmax(maximum, load(i));
    maximum = ReduceRow<kRows>(maximum, maximum, Max{});
    Real sum = 0;
#pragma unroll 4
    for (std::int64_t i = first; i < visible; i += step) sum += exp((load(i) - maximum) * factor);
    const Real scale = 1 / ReduceRow<kRows>(sum, Real{0}, Sum{});
    for (std::int64_t i = first; exists && i < args.width; i += step) {
      const Real probability = i < visible ? exp((load(i) - maximum) * factor) * scale : 0;
      if constexpr (kIsDouble) {
        out[i * args.out_stride] = probability;
      } else {
        out[i * args.out_stride] = FromFloat<T>(probability);
      }
    }
  }
}

template <typename T, int kRows>
void LaunchPasses(const Context& context, const RowSoftmax::Args& args) {
  constexpr std::int64_t kColumnsPerThread = 8;
  const auto wanted =
      RoundUp<std::int64_t>(CeilDiv(args.width, kColumnsPerThread) * kRows, kWarpSize);
  const auto threads = static_cast<unsigned>(wanted < kMaxBlockThreads ? wanted : kMaxBlockThreads);
  constexpr bool kIsDouble = std::is_same_v<T, double>;
  using Real = std::conditional_t<kIsDouble, double, float>;
  const Real sign = args.Sign();
  const Real factor = kIsDouble && args.scale != 0 ? args.scale * sign : args.Factor();
  Launch(context, SoftmaxInPassesKernel<T, Real, kRows>,
         {GridFor(CeilDiv<std::int64_t>(args.rows.count, kRows)), threads}, args, sign, factor);
}

bool SoftmaxAcrossRows(const Context& context, const RowSoftmax::Args& args) {
  if (!args.HasScatteredColumns()) return false;
  const auto launch = [&](auto x) { LaunchPasses<decltype(x), 32>(context, args); };
  if (args.dtype == DataType::kFloat64) {
    launch(0.0);
  } else {
    DispatchFloat(args.dtype, launch);
  }
  return true;
}

bool SoftmaxOfDoubles(const Context& context, const RowSoftmax::Args& args) {
  LaunchPasses<double, 1>(context, args);
  return true;
}

INFINI_OPS_GPU_KERNEL(RowSoftmax, SoftmaxAcrossRows, Level::kPortable,
                      Features(kFloats, DataType::kFloat64, RowSoftmax::Feature::kScale),
                      /*priority=*/3);
INFINI_OPS_GPU_KERNEL(RowSoftmax, SoftmaxOfDoubles, Level::kPortable,
                      Features(DataType::kFloat64, kScaleAndCausal));

}  // namespace
}  // namespace infini::ops::gpu
