// Packs and decodes weights in any layout. A thread owns a span of two rows to pack, or one run of
// a row to decode.

#include "primitives/product/packed_weights.h"

#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "gpu/base/scratch.h"
#include "primitives/product/formats/readers.h"

namespace infini::ops::gpu {
namespace {

__global__ void ClearKernel(const PackedMatrices packed, std::int64_t items,
                            Divisor vectors_per_matrix) {
  ForEachItem(items, [&](std::int64_t item) {
    const std::int64_t vector = vectors_per_matrix.Split(item);
    const std::uint64_t words[2] = {vector == 0 ? packed.format.tag : 0, 0};
    reinterpret_cast<uint4*>(packed[/*expert=*/item])[vector] = BitCast<uint4>(words);
  });
}

constexpr int kSortThreads = 256;

// A stable counting sort. A block owns a matrix, and takes its columns a thread each, in order.
// `all_counts` has room for a number for each group of each matrix.
__global__ void __launch_bounds__(kSortThreads)
    SortColumnsKernel(const RepackWeights::Args args, int* all_counts, const IndexGuard guard) {
  __shared__ int group_of_thread[kSortThreads];
  const PackedFormat& format = args.packed.format;
  const int thread = static_cast<int>(threadIdx.x), groups = CeilDiv(format.k, format.group_size);
  WaitForPreviousKernel();
  for (std::int64_t expert = blockIdx.x; expert < args.packed.count; expert += gridDim.x) {
    int* const counts = all_counts + expert * groups;
    for (int group = thread; group < groups; group += kSortThreads) counts[group] = 0;
    for (int first = 0; first < format.k; first += kSortThreads) {
      const int column = first + thread;
      const int group = column < format.k ? args.GroupOfColumn(expert, column) : -1;
      const bool is_valid = column < format.k && guard.Check(group, groups);
      group_of_thread[thread] = group;
      __syncthreads();  // The counts cover all columns before `first`.
      int rank = is_valid ? counts[group] : 0;
      for (int other = 0; other < thread; ++other) rank += group_of_thread[other] == group ? 1 : 0;
      __syncthreads();  // All have read their counts and the others' groups.
      if (!is_valid) continue;
      atomicAdd(&counts[group], 1);
      const int position = args.SortedPosition(group, rank);
      if (position >= 0) {
        args.SortedColumns(expert)[position] = column;
      } else {
        guard.Report(group, kCrowdedGroup);
      }
    }
  }
}

struct Spans {
  int columns;
  Divisor per_strip;
  Divisor strips;
};

// Small blocks, since a span may be two whole rows. A matrix then has work for only a few thousand
// threads.
constexpr int kRepackThreads = 64;

template <typename Reader>
__global__ void RepackKernel(const RepackWeights::Args args, std::int64_t items,
                             const Spans spans) {
  WaitForPreviousKernel();
  const std::int64_t step = std::int64_t{gridDim.x} * kRepackThreads;
  for (std::int64_t item = blockIdx.x * kRepackThreads + threadIdx.x; item < items; item += step) {
    const auto pair = static_cast<int>(item % RepackWeights::kRowPairs);
    std::int64_t rest = item / RepackWeights::kRowPairs;
    const auto span = static_cast<int>(spans.per_strip.Split(rest));
    const auto strip = static_cast<int>(spans.strips.Split(rest));
    args.PackSpan<Reader>(/*expert=*/rest, strip, pair, span * spans.columns, spans.columns);
  }
}

bool RepackBySpan(const Context& context, const RepackWeights::Args& args) {
  const PackedFormat& format = args.packed.format;
  const std::int64_t experts = args.packed.count;
  const std::int64_t counts = format.is_permuted ? CeilDiv(format.k, format.group_size) : 0;
  const Scratch scratch(context, experts * counts * sizeof(int));

  const std::int64_t vectors = args.matrix_bytes / kPackedAlignment;
  Launch(context, ClearKernel, ShapeForItems(experts * vectors), args.packed, experts * vectors,
         Divisor(vectors));
  if (format.is_permuted) {
    Launch(context, SortColumnsKernel, {GridFor(experts), kSortThreads}, args, scratch.data<int>(),
           IndexGuard(context, "g_idx"));
  }
  const int columns = args.SpanColumns();
  const Spans spans{columns, Divisor(CeilDiv(format.k, columns)),
                    Divisor(CeilDiv(format.n, kTileRows))};
  const std::int64_t items =
      experts * spans.strips.value() * spans.per_strip.value() * RepackWeights::kRowPairs;
  const LaunchShape shape{GridFor(CeilDiv<std::int64_t>(items, kRepackThreads)), kRepackThreads};
  VisitReader(format, args.checkpoint.source, [&](auto reader) {
    Launch(context, RepackKernel<TypeOf<decltype(reader)>>, shape, args, items, spans);
  });
  return true;
}

// The weights that a thread decodes.
constexpr int kRun = 8;

struct Decoding {
  PackedMatrices packed;
  StridedSpace<2> rows;
  const void* indices;
  DataType index_dtype;
  void* out;
  std::int64_t out_stride;
  Divisor runs_per_row;
  IndexGuard index_guard;
  IndexGuard tag_guard;

  // The matrix and the row that go to `position`. It is null if the row is out of range, or under
  // a foreign tag.
  __device__ const void* Find(std::int64_t position, std::int64_t index_offset,
                              std::int64_t& row) const {
    const PackedFormat& format = packed.format;
    const std::int64_t expert = indices == nullptr ? position / format.n : 0;
    row = indices == nullptr ? position % format.n : LoadIndex(indices, index_dtype, index_offset);
    if (!index_guard.Check(row, format.n)) return nullptr;
    if (format.IsTagOf(packed[expert])) return packed[expert];
    tag_guard.Report(expert, kForeignTag);
    return nullptr;
  }
};

template <typename T>
__global__ void DecodeKernel(const Decoding decoding, std::int64_t items) {
  const PackedFormat& format = decoding.packed.format;
  ForEachItem(items, [&](std::int64_t item) {
    const int first = static_cast<int>(decoding.runs_per_row.Split(item)) * kRun;
    const Offsets<2> offsets = decoding.rows[item];
    std::int64_t row = 0;
    const void* const matrix = decoding.Find(item, offsets[DecodeRows::kIndices], row);
    float weights[kRun] = {};
    if (matrix != nullptr) DecodeWeights(format, matrix, row, first, weights);
    T* const out = static_cast<T*>(decoding.out) + offsets[DecodeRows::kOut];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i >= format.k) break;
      const int column = matrix == nullptr ? first + i : format.ColumnAt(matrix, first + i);
      out[column * decoding.out_stride] = FromFloat<T>(weights[i]);
    }
  });
}

bool DecodeByRun(const Context& context, const DecodeRows::Args& args) {
  const bool has_indices = args.indices != nullptr;
  const Decoding decoding{args.packed,
                          args.Rows(),
                          has_indices ? args.indices->data() : nullptr,
                          has_indices ? args.indices->dtype() : DataType::kInt32,
                          args.out.data(),
                          args.out.stride(-1),
                          Divisor(CeilDiv(args.packed.format.k, kRun)),
                          IndexGuard(context, "indices"),
                          IndexGuard(context, "packed")};
  const std::int64_t items = decoding.rows.count * decoding.runs_per_row.value();
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    Launch(context, DecodeKernel<decltype(zero)>, ShapeForItems(items), decoding, items);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(RepackWeights, RepackBySpan, Level::kPortable, kVisitedLayouts);
INFINI_OPS_GPU_KERNEL(DecodeRows, DecodeByRun, Level::kPortable,
                      Features(kVisitedLayouts, kFloats));

}  // namespace
}  // namespace infini::ops::gpu
