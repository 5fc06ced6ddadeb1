// Two kernels. In the first, a row spreads over many blocks: each works out for itself how many
// drafts stay, and each of its warps sums the masses of one chunk of the row to draw from. In the
// second, a block owns a row, and finds the chunk of the draw and then its token.

#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/scan.cuh"
#include "gpu/base/scratch.h"
#include "primitives/sampling/verify_drafts.h"

namespace infini::ops::gpu {
namespace {

using Weights = VerifyDrafts::Weights;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTokensPerThread = 16;
constexpr int kChunkSize = kWarpSize * kTokensPerThread;

struct ChunkMass {
  std::uint64_t residual;
  std::uint64_t target;  // For a row whose residual has none.
};

struct Problem {
  VerifyDrafts::Args args;
  int chunks;  // Of a row, as is the next.
  int blocks;
  ChunkMass* masses;   // `[batch, chunks]`
  std::int64_t* kept;  // `[batch]`
};

// The whole block calls.
__device__ std::int64_t CountKept(const VerifyDrafts::Args& args, std::int64_t row) {
  __shared__ BlockReduceStorage<std::int64_t> storage;
  std::int64_t dropped = 0;  // A draft that is refused takes those after it along.
  for (std::int64_t place = threadIdx.x; place < args.drafts; place += kThreads) {
    if (!args.Keeps(row, place)) dropped = max(dropped, args.drafts - place);
  }
  return args.drafts - BlockReduce(dropped, dropped, Max{}, storage);
}

// The whole warp calls.
__device__ ChunkMass MassOfChunk(const Weights& weights, int chunk, int vocabulary) {
  const int first = chunk * kChunkSize + threadIdx.x % kWarpSize;
  float targets[kTokensPerThread] = {}, drafts[kTokensPerThread] = {};
#pragma unroll
  for (int i = 0; i < kTokensPerThread; ++i) {
    const int token = min(first + i * kWarpSize, vocabulary - 1);
    targets[i] = weights.Target(token);
    drafts[i] = weights.Draft(token);
  }
  ChunkMass mass{0, 0};
#pragma unroll
  for (int i = 0; i < kTokensPerThread; ++i) {
    const float target = first + i * kWarpSize < vocabulary ? targets[i] : 0;
    mass.residual += weights.MassOf(target, drafts[i]);
    mass.target += weights.MassOfWeight(target);
  }
  return {WarpReduce(mass.residual, Sum{}), WarpReduce(mass.target, Sum{})};
}

__global__ void __launch_bounds__(kThreads) WeighKernel(const Problem problem) {
  const VerifyDrafts::Args& args = problem.args;
  AllowNextKernel();
  WaitForPreviousKernel();
  for (std::int64_t task = blockIdx.x; task < args.batch * problem.blocks; task += gridDim.x) {
    const std::int64_t row = task / problem.blocks;
    const int chunk =
        static_cast<int>(task - row * problem.blocks) * kWarps + threadIdx.x / kWarpSize;
    const std::int64_t kept = CountKept(args, row);
    if (chunk < problem.chunks) {
      const ChunkMass mass =
          MassOfChunk(args.WeightsAt(row, kept), chunk, static_cast<int>(args.vocabulary));
      if (threadIdx.x % kWarpSize == 0) problem.masses[row * problem.chunks + chunk] = mass;
    }
    if (chunk == 0 && threadIdx.x == 0) problem.kept[row] = kept;
    __syncthreads();
  }
}

// The item at which a running total reaches its goal, and what was left of the goal before it.
struct Reached {
  int item;  // -1 if the total is 0.
  std::uint64_t rest;
};

// Searches `count` items of `size_of(item)` for `goal_of(total)`. The whole block calls.
template <typename SizeOf, typename GoalOf>
__device__ Reached Search(int count, const SizeOf& size_of, const GoalOf& goal_of) {
  __shared__ BlockReduceStorage<std::uint64_t> storage;
  __shared__ std::uint64_t total;
  __shared__ Reached reached;
  const int share = CeilDiv(count, kThreads);
  const int first = threadIdx.x * share;
  const int end = min(first + share, count);
  std::uint64_t own = 0;
#pragma unroll 2
  for (int item = first; item < end; ++item) own += size_of(item);
  const std::uint64_t before = BlockExclusiveSum(own, storage);
  if (threadIdx.x == kThreads - 1) {
    total = before + own;
    reached = {-1, 0};
  }
  __syncthreads();
  const std::uint64_t goal = goal_of(total);
  if (before < goal && goal <= before + own) {
    Reached found{first, goal - before};
    while (found.item + 1 < end && size_of(found.item) < found.rest)
      found.rest -= size_of(found.item++);
    reached = found;
  }
  __syncthreads();
  return reached;
}

__global__ void __launch_bounds__(kThreads)
    DrawKernel(const Problem problem, const IndexGuard guard) {
  const VerifyDrafts::Args& args = problem.args;
  AllowNextKernel();
  WaitForPreviousKernel();
  for (std::int64_t row = blockIdx.x; row < args.batch; row += gridDim.x) {
    const std::int64_t kept = problem.kept[row];
    const ChunkMass* const masses = problem.masses + row * problem.chunks;
    const auto draw = [&](std::uint64_t total) { return args.Draw(row, kept, total); };
    Weights weights = args.WeightsAt(row, kept);
    Reached chunk = Search(
        problem.chunks, [&](int i) { return masses[i].residual; }, draw);
    if (chunk.item < 0) {
      weights = weights.TargetAlone();
      chunk = Search(
          problem.chunks, [&](int i) { return masses[i].target; }, draw);
    }
    int drawn = 0;
    if (chunk.item >= 0) {
      const int first = chunk.item * kChunkSize;
      const int size = min(static_cast<int>(args.vocabulary) - first, kChunkSize);
      const auto mass_of = [&](int i) { return weights.MassOf(first + i); };
      drawn =
          first + Search(size, mass_of, [&](std::uint64_t /*total*/) { return chunk.rest; }).item;
    }
    for (std::int64_t place = threadIdx.x; place <= args.drafts; place += kThreads) {
      const std::int64_t id = place < args.drafts ? args.draft_ids(row, place) : sampling::kNone;
      if (id != sampling::kNone) guard.Check(id, args.vocabulary);
      args.Store(row, place, kept, drawn);
    }
  }
}

bool VerifyInChunks(const Context& context, const VerifyDrafts::Args& args) {
  const int chunks = CeilDiv(static_cast<int>(args.vocabulary), kChunkSize);
  const Scratch scratch(context, args.batch * (chunks * sizeof(ChunkMass) + sizeof(std::int64_t)));
  auto* const masses = scratch.data<ChunkMass>();
  auto* const kept = reinterpret_cast<std::int64_t*>(masses + args.batch * chunks);
  const Problem problem{args, chunks, CeilDiv(chunks, kWarps), masses, kept};
  Launch(context, WeighKernel, {GridFor(args.batch * problem.blocks), kThreads}, problem);
  Launch(context, DrawKernel, {GridFor(args.batch), kThreads}, problem,
         IndexGuard(context, "draft_token_ids"));
  return true;
}

INFINI_OPS_GPU_KERNEL(VerifyDrafts, VerifyInChunks, Level::kPortable, kVerifying);

}  // namespace
}  // namespace infini::ops::gpu
