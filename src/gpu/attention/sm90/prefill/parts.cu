// The merge of split tiles. A block of the attention kernel whose first piece continues a tile has
// a column of blocks here. A tile of `n` parts so has `n - 1` columns, which share out its rows,
// and every column reads about as much. A thread takes 16 elements of a row, in two runs of 8: with
// fewer, the work that each repeats for its row would take longer than the loads.

#include "gpu/attention/sm90/prefill/parts.cuh"

#include "gpu/base/items.cuh"
#include "gpu/base/vector.cuh"

namespace infini::ops::gpu::prefill {
namespace {

constexpr int kThreads = 128;
constexpr int kColumnBlocks = 4;
constexpr int kRuns = 2, kRunSize = 8, kRunQuads = kRunSize / Quad::kSize;
constexpr int kInFlight = 3;

struct RowSums {
  SoftmaxState softmax;
  float runs[kRuns][kRunSize];
};

// `load(part)` for `kInFlight` parts at a time.
template <typename Load>
__device__ __forceinline__ RowSums MergeParts(int num_parts, Load load) {
  RowSums all = {SoftmaxState::Empty(), {}};
#pragma unroll 1
  for (int first = 0; first < num_parts; first += kInFlight) {
    RowSums parts[kInFlight];
    SoftmaxState softmax = {all.softmax.max, 0.0F};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      parts[i] = first + i < num_parts ? load(first + i) : RowSums{SoftmaxState::Empty(), {}};
    }
#pragma unroll
    for (const RowSums& part : parts) softmax.max = fmaxf(softmax.max, part.softmax.max);
    const float kept = softmax.Add(all.softmax);
    float factors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) factors[i] = softmax.Add(parts[i].softmax);
    all.softmax = softmax;
#pragma unroll
    for (int at = 0; at < kRuns * kRunSize; ++at) {
      float& sum = all.runs[at / kRunSize][at % kRunSize];
      sum *= kept;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        sum += factors[i] * parts[i].runs[at / kRunSize][at % kRunSize];
      }
    }
  }
  return all;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kColumnBlocks)
    MergeTilePartsKernel(const __grid_constant__ Attention::Args args,
                         const __grid_constant__ Tiling tiling, TileParts parts,
                         Divisor row_threads) {
  AllowNextKernel();
  WaitForPreviousKernel();
  const auto block = static_cast<int>(blockIdx.x);
  const HopperTile tile = parts.first_tile(block);
  const int column = block / tiling.cluster_size() - tile.first_share - 1;
  if (tile.parts < 2 || column < 0) return;

  const attention::Sequence& sequence = tile.sequence;
  const int first_block = block - (column + 1) * tiling.cluster_size();
  const int columns = tile.parts - 1, threads = static_cast<int>(row_threads.value());
#pragma unroll 1
  for (int item = (blockIdx.y * columns + column) * kThreads + threadIdx.x;
       item < tile.strips * kStripRows * threads; item += columns * kColumnBlocks * kThreads) {
    const auto row = static_cast<int>(row_threads.Quotient(item));
    const QueryHead place = tiling.RowAt(tile, row);
    if (place.query >= sequence.num_queries) continue;
    // A row with an odd number of runs has its last one done twice.
    const int first_run = item - row * threads;
    const int runs[kRuns] = {first_run, min(first_run + threads, args.value_dim / kRunSize - 1)};
    RowSums all = MergeParts(tile.parts, [&](int part) {
      const int at = parts.FirstRow(tile, first_block + part * tiling.cluster_size()) + row;
      RowSums sums;
      sums.softmax = parts.softmax(at);
#pragma unroll
      for (int i = 0; i < kRuns * kRunQuads; ++i) {
        const Quad quad = parts.quads(at)[runs[i / kRunQuads] * kRunQuads + i % kRunQuads];
#pragma unroll
        for (int j = 0; j < Quad::kSize; ++j) {
          sums.runs[i / kRunQuads][i % kRunQuads * Quad::kSize + j] = quad.values[j];
        }
      }
      return sums;
    });

    const FinishedRow finished(all.softmax, args.sinks.At(place.head),
                               args.v_scale.At(0, tile.kv_head, 1.0F));
    const int64_t token = sequence.first_query + place.query;
    if (first_run == 0 && args.lse.data != nullptr) {
      *args.lse.Row<float>(sequence.index, token, place.head) = finished.LogSumExp();
    }
    T* const out = args.out.Row<T>(sequence.index, token, place.head);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      for (float& sum : all.runs[run]) sum = finished.Output(sum);
      Vector<T, kRunSize>::FromFloats(all.runs[run]).Store(out + runs[run] * kRunSize);
    }
  }
}

}  // namespace

void MergeTileParts(const Context& context, const Attention::Args& args, const Tiling& tiling,
                    const TileParts& parts) {
  const auto kernel =
      DispatchHalfFloat(args.dtype, [](auto zero) { return MergeTilePartsKernel<decltype(zero)>; });
  Launch(context, kernel, {dim3(parts.blocks(), kColumnBlocks), kThreads}, args, tiling, parts,
         Divisor(CeilDiv(args.value_dim, kRuns * kRunSize)));
}

}  // namespace infini::ops::gpu::prefill
