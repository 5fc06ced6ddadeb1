// The merge of many bands with few parts each. A warp takes a whole row, where `MergeSplits` would
// start four times the threads, and on an H100 need several waves of them.

#include "gpu/attention/sm80/wide/call.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/launch.h"
#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/vector.cuh"

namespace infini::ops::gpu::wide {
namespace {

constexpr int kMergeWarps = 8;

template <typename T>
__global__ void __launch_bounds__(kMergeWarps* kWarpSize, 4)
    MergeRowsKernel(const __grid_constant__ Attention::Args args, SplitResults splits,
                    Divisor num_heads, Divisor group_size) {
  constexpr int kQuads = kMaxValueDims / Quad::kSize / kWarpSize;
  const unsigned row = blockIdx.x * kMergeWarps + threadIdx.x / kWarpSize;
  const auto query = static_cast<int>(num_heads.Quotient(row));
  const int head = static_cast<int>(row) - query * args.num_heads;
  const int last_quad = args.value_dim / Quad::kSize - 1;
  AllowNextKernel();
  WaitForPreviousKernel();
  const SplitSequence band = splits.sequence(blockIdx.y);
  if (band.num_parts < 2 || query >= band.num_queries) return;

  const auto load = [&](int part, int i) {
    const int at = splits.RowOf(band.first_part + part, query, head);
    return PartialAttention{splits.softmax(at),
                            splits.quads(at)[min(Lane() + i * kWarpSize, last_quad)]};
  };
  PartialAttention all[kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) all[i] = PartialAttention::Merge({load(0, i), load(1, i)});
#pragma unroll 2
  for (int part = 2; part < band.num_parts; ++part) {
    const SoftmaxState before = all[0].softmax;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      all[i] = PartialAttention::Merge({{before, all[i].quad}, load(part, i)});
    }
  }

  const FinishedRow finished(all[0].softmax, args.sinks.At(head),
                             args.v_scale.At(0, group_size.Quotient(head), 1));
  const int token = band.first_query + query;
  if (Lane() == 0 && args.lse.data != nullptr) {
    *args.lse.Row<float>(band.index, token, head) = finished.LogSumExp();
  }
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    const int quad = Lane() + i * kWarpSize;
    if (quad > last_quad) break;
    Vector<T, Quad::kSize>::Generate([&](int j) {
      return finished.Output(all[i].quad.values[j]);
    }).Store(args.out.Row<T>(band.index, token, head) + quad * Quad::kSize);
  }
}

}  // namespace

void MergeBands(const Context& context, const Attention::Args& bands, const SplitResults& splits) {
  // With fewer rows the warps would crowd onto a few multiprocessors.
  constexpr int kManyRows = 2048, kFewParts = 8;
  if (int64_t{bands.max_queries} * bands.num_heads * splits.num_sequences() < kManyRows ||
      splits.max_parts() > kFewParts * splits.num_sequences()) {
    return MergeSplits(context, bands, splits, /*lists_lone_sequence=*/true);
  }
  const dim3 grid(CeilDiv(bands.max_queries * bands.num_heads, kMergeWarps),
                  splits.num_sequences());
  Launch(context,
         DispatchHalfFloat(bands.dtype, [](auto zero) { return MergeRowsKernel<decltype(zero)>; }),
         {grid, kMergeWarps * kWarpSize}, bands, splits, Divisor(bands.num_heads),
         Divisor(bands.group_size()));
}

}  // namespace infini::ops::gpu::wide
