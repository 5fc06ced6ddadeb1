// A warp searches a piece of a row. Where there are too few rows to fill the device, a row has
// several pieces, and a second kernel picks among their winners.

#include <optional>

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "gpu/base/scratch.h"
#include "primitives/sampling/first_maximum.h"

namespace infini::ops::gpu {
namespace {

using Candidate = FirstMaximum::Candidate;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLoads = 8;  // In flight in each thread.

__device__ Candidate BestInWarp(Candidate own) {
  const std::int64_t rank = WarpReduce(own.rank, Max{});
  return {rank, -WarpReduce(own.rank == rank ? -own.index : -INT64_MAX, Max{})};
}

// The first maximum among a lane's columns, which are `offset_of(i)` elements into the row.
template <typename T, typename OffsetOf>
__device__ Candidate Search(const T* row, std::int64_t begin, std::int64_t end,
                            const OffsetOf& offset_of) {
  Candidate best{INT64_MIN, begin < end ? begin : INT64_MAX};
  for (std::int64_t first = begin; first < end; first += kLoads * kWarpSize) {
    T loaded[kLoads];
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const std::int64_t i = first + j * kWarpSize;
      loaded[j] = row[offset_of(i < end ? i : first)];  // A repeat cannot win.
    }
    auto rank = FirstMaximum::Rank(loaded[0]);
    int place = 0;
#pragma unroll
    for (int j = 1; j < kLoads; ++j) {
      if (FirstMaximum::Rank(loaded[j]) > rank) {
        rank = FirstMaximum::Rank(loaded[j]);
        place = j;
      }
    }
    if (rank > best.rank) best = {rank, first + place * kWarpSize};
  }
  return best;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    SearchKernel(const FirstMaximum::Args args, std::int64_t pieces, std::int64_t piece_size,
                 Candidate* winners) {
  const int lane = threadIdx.x % kWarpSize;
  AllowNextKernel();
  WaitForPreviousKernel();
  for (std::int64_t task = std::int64_t{kWarps} * blockIdx.x + threadIdx.x / kWarpSize;
       task < args.rows.count * pieces; task += std::int64_t{kWarps} * gridDim.x) {
    const Offsets<2> offsets = args.rows[task / pieces];
    const T* row = static_cast<const T*>(args.input) + offsets[0];
    const std::int64_t begin = task % pieces * piece_size;
    const std::int64_t end = min(begin + piece_size, args.columns.count);
    Candidate best;
    if (args.columns.rank == 1) {
      const std::int64_t stride = args.columns.outermost.strides[0];
      best = Search(row, begin + lane, end, [=](std::int64_t i) { return i * stride; });
    } else {
      for (std::int64_t i = begin + lane; i < end; i += kWarpSize) {
        best = best.Or({FirstMaximum::Rank(row[args.columns[i][0]]), i});
      }
    }
    best = BestInWarp(best);
    if (lane == 0 && pieces == 1) args.Store(offsets[1], best.index);
    if (lane == 0 && pieces > 1) winners[task] = best;
  }
}

// One warp for each row.
__global__ void PickKernel(const FirstMaximum::Args args, std::int64_t pieces,
                           const Candidate* winners) {
  AllowNextKernel();
  WaitForPreviousKernel();
  Candidate best;
  for (std::int64_t piece = threadIdx.x; piece < pieces; piece += kWarpSize) {
    best = best.Or(winners[blockIdx.x * pieces + piece]);
  }
  best = BestInWarp(best);
  if (threadIdx.x == 0) args.Store(args.rows[blockIdx.x][1], best.index);
}

bool ArgmaxInWarps(const Context& context, const FirstMaximum::Args& args) {
  constexpr std::int64_t kSmallestPiece = 4 * kLoads * kWarpSize;
  const DeviceFacts& facts = FactsOf(context);
  const std::int64_t warps = facts.multiprocessors * facts.threads_per_multiprocessor / kWarpSize;
  const std::int64_t share = CeilDiv(args.columns.count, CeilDiv(warps, args.rows.count));
  const std::int64_t piece_size = RoundUp(share, kSmallestPiece);
  const std::int64_t pieces = CeilDiv(args.columns.count, piece_size);
  const std::int64_t tasks = args.rows.count * pieces;

  std::optional<Scratch> scratch;
  if (pieces > 1) scratch.emplace(context, tasks * sizeof(Candidate));
  Candidate* winners = scratch ? scratch->data<Candidate>() : nullptr;
  FirstMaximum::DispatchReal(args.dtype, [&](auto x) {
    Launch(context, SearchKernel<decltype(x)>,
           {GridFor(CeilDiv<std::int64_t>(tasks, kWarps)), kThreads}, args, pieces, piece_size,
           winners);
  });
  if (pieces > 1) {
    const auto rows = static_cast<unsigned>(args.rows.count);  // Fewer than `warps`.
    Launch(context, PickKernel, {rows, kWarpSize}, args, pieces, winners);
  }
  return true;
}

INFINI_OPS_GPU_KERNEL(FirstMaximum, ArgmaxInWarps, Level::kPortable, FirstMaximum::kRealTypes);

}  // namespace
}  // namespace infini::ops::gpu
