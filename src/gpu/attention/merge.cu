// A block owns a tile of rows, each one head of one token. One thread weighs each row, so that
// `out_lse` may be an input. All threads then merge the tile's vectors, which they have prefetched.

#include "primitives/attention/merge.h"

#include <algorithm>

#include "gpu/attention/softmax_state.cuh"
#include "gpu/base/items.cuh"
#include "gpu/base/vector.cuh"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 256;

template <typename T>
struct Problem {
  attention::LogSumExps lse;
  RankedView<const T, 3> prefix, suffix;
  RankedView<T, 3> out;
  Divisor heads, vectors;
  int64_t rows;
  int tile_rows;  // At most `kThreads`.
};

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) MergeKernel(const Problem<T> problem) {
  __shared__ attention::MergeWeights weights[kThreads];
  AllowNextKernel();
  for (int64_t first = int64_t{blockIdx.x} * problem.tile_rows; first < problem.rows;
       first += int64_t{gridDim.x} * problem.tile_rows) {
    const int64_t rows = attention::Min<int64_t>(problem.tile_rows, problem.rows - first);
    const auto for_each_vector = [&](const auto& visit) {
#pragma unroll 1
      for (int64_t item = threadIdx.x; item < rows * problem.vectors.value(); item += kThreads) {
        int64_t row = item;
        const int64_t column = problem.vectors.Split(row) * kSize;
        int64_t token = first + row;
        const int64_t head = problem.heads.Split(token);
        visit(row, problem.prefix.At(token, head, column), problem.suffix.At(token, head, column),
              problem.out.At(token, head, column));
      }
    };
    for_each_vector([](int64_t /*row*/, const T* prefix, const T* suffix, T* /*out*/) {
      Prefetch(prefix);
      Prefetch(suffix);
    });
    WaitForPreviousKernel();

    if (threadIdx.x < rows) {
      int64_t token = first + threadIdx.x;
      const int64_t head = problem.heads.Split(token);
      weights[threadIdx.x] = problem.lse.template Merge<AttentionMath>(token, head);
    }
    __syncthreads();
    for_each_vector([&](int64_t row, const T* prefix, const T* suffix, T* out) {
      using Vec = Vector<T, kSize>;
      float of_prefix[kSize], of_suffix[kSize];
      Vec::Load(prefix).ToFloats(of_prefix);
      Vec::Load(suffix).ToFloats(of_suffix);
      const attention::MergeWeights own = weights[row];
      Vec::Generate([&](int i) { return own.Output(of_prefix[i], of_suffix[i]); }).Store(out);
    });
    __syncthreads();
  }
}

template <typename T, int kSize>
void LaunchMerge(const Context& context, const MergeAttnStates::Args& args) {
  constexpr int64_t kBlocksToFillAnSm = 8;
  const int64_t rows = Dim(args.out, 0) * Dim(args.out, 1), vectors = Dim(args.out, 2) / kSize;
  const bool is_large =
      rows * vectors > kThreads * kBlocksToFillAnSm * FactsOf(context).multiprocessors;
  const int64_t tile_vectors = is_large ? 2 * kThreads : kThreads;
  const auto tile_rows = static_cast<int>(
      std::clamp<int64_t>(tile_vectors / std::max<int64_t>(vectors, 1), 1, kThreads));
  const Problem<T> problem{attention::LogSumExps(args),
                           RankedView<const T, 3>(args.prefix_output),
                           RankedView<const T, 3>(args.suffix_output),
                           RankedView<T, 3>(args.out),
                           Divisor(Dim(args.out, 1)),
                           Divisor(vectors),
                           rows,
                           tile_rows};
  Launch(context, MergeKernel<T, kSize>, {GridFor(CeilDiv<int64_t>(rows, tile_rows)), kThreads},
         problem);
}

bool MergeByTile(const Context& context, const MergeAttnStates::Args& args) {
  const bool has_vectors = args.out.size(2) * args.out.element_size() % kVectorBytes == 0 &&
                           HasAlignedRows(args.prefix_output, kVectorBytes) &&
                           HasAlignedRows(args.suffix_output, kVectorBytes) &&
                           HasAlignedRows(args.out, kVectorBytes);
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (has_vectors) return LaunchMerge<T, kVectorSize<T>>(context, args);
    LaunchMerge<T, 1>(context, args);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(MergeAttnStates, MergeByTile, Level::kPortable, kFloats);

}  // namespace
}  // namespace infini::ops::gpu
