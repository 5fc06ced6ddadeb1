// A softmax of rows too wide for the registers, which are therefore read twice. A warp takes one
// chunk of a row at a time: first for its (maximum, sum), and once a block has merged those of
// the row, for its probabilities. The layout depends on the width alone.

#include <cmath>
#include <cstdint>

#include "gpu/base/scratch.h"
#include "gpu/softmax/softmax.cuh"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr std::int64_t kChunkSize = kWarpSize * kWideShare;

struct Problem {
  RowSoftmax::Args args;
  float sign;
  float log2_factor;
  std::int64_t chunks;  // Of one row.
  SoftmaxTerms* of_chunk;
  SoftmaxTerms* of_row;
};

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) ChunkKernel(const Problem problem, bool writes) {
  const RowSoftmax::Args& args = problem.args;
  const std::int64_t tasks = args.rows.count * problem.chunks;
  const int lane = threadIdx.x % kWarpSize;
  AllowNextKernel();
  WaitForPreviousKernel();
  for (std::int64_t turn = std::int64_t{kWarps} * blockIdx.x + threadIdx.x / kWarpSize;
       turn < tasks; turn += std::int64_t{kWarps} * gridDim.x) {
    // The second reading goes backwards, to start with what is still in the cache.
    const std::int64_t task = writes ? tasks - 1 - turn : turn;
    const std::int64_t row = task / problem.chunks;
    const std::int64_t first = (task - row * problem.chunks) * kChunkSize + lane * kSize;
    const auto columns_before = [&](std::int64_t end) {
      return static_cast<int>(end < first ? 0 : min(end - first, kChunkSize));
    };
    RowShare<T, kSize, kWideShare> share(kWarpSize * kSize, columns_before(args.width),
                                         columns_before(args.VisibleColumns(row)));
    const Offsets<2> offsets = args.rows[row];
    const T* input = static_cast<const T*>(args.input) + offsets[0] + first * args.input_stride;
    const SoftmaxTerms whole = writes ? problem.of_row[row] : SoftmaxTerms{};
    const float own_maximum = share.Load(input, args.input_stride, problem.sign);
    const float maximum = writes ? whole.maximum : WarpReduce(own_maximum, Max{});
    const float own_sum = share.Exponentiate(maximum, problem.log2_factor);
    if (writes) {
      T* out = static_cast<T*>(args.out) + offsets[1] + first * args.out_stride;
      share.Store(out, args.out_stride, 1 / whole.sum);
    } else {
      const float sum = WarpReduce(own_sum, Sum{});
      if (lane == 0) problem.of_chunk[task] = {maximum, sum};
    }
  }
}

__global__ void __launch_bounds__(kThreads) MergeChunksKernel(const Problem problem) {
  __shared__ BlockReduceStorage<float> maxima, sums;
  AllowNextKernel();
  WaitForPreviousKernel();
  for (std::int64_t row = blockIdx.x; row < problem.args.rows.count; row += gridDim.x) {
    const SoftmaxTerms* const terms = problem.of_chunk + row * problem.chunks;
    float maximum = -HUGE_VALF;
#pragma unroll 4
    for (std::int64_t i = threadIdx.x; i < problem.chunks; i += kThreads) {
      maximum = fmaxf(maximum, terms[i].maximum);
    }
    maximum = BlockReduce(maximum, maximum, Max{}, maxima);
    float sum = 0;
#pragma unroll 4
    for (std::int64_t i = threadIdx.x; i < problem.chunks; i += kThreads) {
      sum += terms[i].SumAgainst(maximum, problem.log2_factor);
    }
    sum = BlockReduce(sum, 0.0F, Sum{}, sums);
    if (threadIdx.x == 0) problem.of_row[row] = {maximum, sum};
  }
}

bool SoftmaxInChunks(const Context& context, const RowSoftmax::Args& args) {
  const std::int64_t chunks = CeilDiv(args.width, kChunkSize);
  const std::int64_t tasks = args.rows.count * chunks;
  const Scratch scratch(context, (tasks + args.rows.count) * sizeof(SoftmaxTerms));
  auto* const terms = scratch.data<SoftmaxTerms>();
  const Problem problem{args, args.Sign(), args.Factor() * kLog2E, chunks, terms, terms + tasks};
  const auto kernel = DispatchFloat(args.dtype, [&](auto x) {
    using T = decltype(x);
    return args.width % kVectorSize<T> == 0 ? ChunkKernel<T, kVectorSize<T>> : ChunkKernel<T, 1>;
  });
  const LaunchShape shape{GridFor(CeilDiv<std::int64_t>(tasks, kWarps)), kThreads};
  Launch(context, kernel, shape, problem, /*writes=*/false);
  Launch(context, MergeChunksKernel, {GridFor(args.rows.count), kThreads}, problem);
  Launch(context, kernel, shape, problem, /*writes=*/true);
  return true;
}

INFINI_OPS_GPU_KERNEL(RowSoftmax, SoftmaxInChunks, Level::kPortable,
                      Features(kFloats, kScaleAndCausal), /*priority=*/1);

}  // namespace
}  // namespace infini::ops::gpu
