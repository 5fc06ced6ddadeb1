#pragma once

// Quantizes aligned rows of a 16-bit float, and reads them once. `blockDim.x` threads keep a
// segment of a row in registers, and a block has `blockDim.y` segments. A row with one dynamic
// scale is one segment, or one for each block of a cluster; other rows are cut anywhere between
// two groups.

#include <cstdint>

#include "gpu/base/cluster.cuh"
#include "gpu/base/row_grid.cuh"
#include "gpu/elementwise/gate_vectors.cuh"
#include "gpu/elementwise/quantize.cuh"
#include "primitives/elementwise/quantize_rows.h"

namespace infini::ops::gpu {

template <typename T>
struct SegmentProblem {
  const T* first;   // `g`, or the input itself.
  const T* second;  // `u`. If they are interleaved, the vector after `first`.
  std::uint8_t* out;
  float* scales;
  std::uint32_t vectors;  // In a row of `out`.
  Divisor segments_per_row;
  RowGrid<4> rows;
  Quantizer quantizer;
  Gate gate;
};

template <typename T, bool kIsGated, int kHeld, typename Cluster>
__global__ void __launch_bounds__(kMaxBlockThreads)
    QuantizeSegmentsKernel(const SegmentProblem<T> problem) {
  using Op = QuantizeRows;
  using Vec = Vector<T, kQuantizedVectorSize>;
  constexpr unsigned kEarlyBlocks = 512;  // About those that start before the previous kernel ends.
  AllowNextKernel();

  const std::uint32_t segment = blockIdx.x * blockDim.y + threadIdx.y;
  const std::uint32_t row = problem.segments_per_row.Quotient(segment);
  const auto place = segment - row * static_cast<std::uint32_t>(problem.segments_per_row.value());
  const std::uint32_t first = place * kHeld * blockDim.x + threadIdx.x;
  const std::uint32_t end = row < problem.rows.count ? problem.vectors : 0;
  const Offsets<4> offsets = problem.rows[row];
  const bool is_interleaved = kIsGated && problem.gate.is_interleaved;
  const auto vector_at = [first](int h) -> std::uint32_t { return first + h * blockDim.x; };
  const auto for_each_held = [&](auto visit) {
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      const std::uint32_t vector = vector_at(h);
      const std::uint32_t column = (is_interleaved ? 2 : 1) * kQuantizedVectorSize * vector;
      if (vector < end) visit(h, offsets[Op::kInput] + column);
    }
  };
  const QuantizedShare share(problem.quantizer, problem.out + offsets[Op::kOut],
                             problem.scales + offsets[Op::kScales], vector_at, end);

  if (blockIdx.x < kEarlyBlocks) {
    for_each_held([&](int, std::int64_t offset) {
      Prefetch(problem.first + offset);
      if constexpr (kIsGated) Prefetch(problem.second + offset);
    });
  }
  WaitForPreviousKernel();

  Vec held[kHeld] = {}, ups[kHeld] = {};
  for_each_held([&](int h, std::int64_t offset) {
    held[h] = Vec::Load(problem.first + offset);
    if constexpr (kIsGated) ups[h] = Vec::Load(problem.second + offset);
  });
  const float scale_or_bound = share.LoadScaleOrBound();
  if constexpr (kIsGated) {
    if (is_interleaved) {
#pragma unroll
      for (int h = 0; h < kHeld; ++h) Deinterleave(held[h], ups[h]);
    }
    GateVectors(problem.gate, held, ups);
  }
  if constexpr (Cluster::kMaxSize == 1) {
    share.Store(held, scale_or_bound, [](float amax) { return LargestInRow(amax); });
  } else {
    share.Store(held, scale_or_bound, [](float amax) {
      amax = ClusterReduce<Cluster>(amax, Max{});
      Cluster::Arrive();
      return amax;
    });
    Cluster::Wait();
  }
}

// Cuts each row into segments of `threads * kHeld` vectors. False if the layout does not allow it.
template <bool kIsGated, int kHeld, typename Cluster = SingleBlock>
bool LaunchSegments(const Context& context, const QuantizeRows::Args& args, int threads,
                    std::int64_t segments_per_row) {
  constexpr std::int64_t kWidestRow = 1 << 30;
  const bool is_interleaved = kIsGated && args.gate->is_interleaved;
  const std::int64_t width = Dim(args.out, -1);
  const StridedSpace<4> rows = args.Rows();
  const bool has_vectors = is_interleaved ? AreAlignedPairs(args.input, args.up)
                                          : HasAlignedRows(args.input, kVectorBytes) &&
                                                HasAlignedRows(args.up, kVectorBytes);
  if (!has_vectors || !HasAlignedRows(args.out, kQuantizedVectorSize) ||
      width % kQuantizedVectorSize != 0 || width > kWidestRow || rows.rank > RowGrid<4>::kMaxRank) {
    return false;
  }
  const std::int64_t segments = rows.count * segments_per_row;
  LaunchShape shape{{}, BlockForRows(context, segments, threads)};
  if constexpr (Cluster::kMaxSize > 1) {
    shape.block = threads;
    shape.cluster = static_cast<unsigned>(segments_per_row);
  }
  const auto blocks = CeilDiv<std::int64_t>(segments, shape.block.y);
  if (blocks != GridFor(blocks)) return false;
  shape.grid = GridFor(blocks);
  DispatchHalfFloat(args.input.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const T* const first = DataAs<T>(args.input);
    const SegmentProblem<T> problem{first,
                                    is_interleaved ? first + kVectorSize<T> : DataAs<T>(args.up),
                                    DataAs<std::uint8_t>(args.out),
                                    DataAs<float>(args.quantization.scales),
                                    static_cast<std::uint32_t>(width / kQuantizedVectorSize),
                                    Divisor(segments_per_row),
                                    RowGrid<4>(rows),
                                    args.quantization.quantizer,
                                    kIsGated ? *args.gate : Gate{}};
    Launch(context, QuantizeSegmentsKernel<T, kIsGated, kHeld, Cluster>, shape, problem);
  });
  return true;
}

}  // namespace infini::ops::gpu
