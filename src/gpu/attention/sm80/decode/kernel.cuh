#pragma once

// Attention for a few queries per sequence, which is bound by reading K and V.
//
// A warp is one worker (see schedule.cuh) for one column: 16 rows of one KV head. The warps
// of a block have neighbouring heads and keep in step, so that they read adjacent memory. Each has
// a list of pieces, a `cp.async` ring and a softmax. It writes the output of a sequence that it has
// to itself, and otherwise leaves its part for `MergeSplits`.

#include <cstdint>

#include "gpu/attention/sm80/decode/loader.cuh"
#include "gpu/attention/sm80/decode/prefetch.cuh"
#include "gpu/attention/sm80/decode/rows.cuh"
#include "gpu/attention/sm80/decode/schedule.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/sm80/ptx.cuh"

namespace infini::ops::gpu::decode {

constexpr int kRingBytes = 16 * 1024;
constexpr int kMaxBlockWarps = 8;

template <typename T, int kElementBytes, int kPaddedDim>
struct Shape {
  using Loader = TileLoader<kElementBytes, kPaddedDim>;
  using Rows = QueryRows<T, kElementBytes, kPaddedDim>;
  static constexpr int kDim = kPaddedDim;
  static constexpr int kBytes = kElementBytes;
  static constexpr int kStageBytes = Loader::Layout::kStageBytes;
  static constexpr int kStages = attention::Max(kRingBytes / kStageBytes, 2);

  // A warp's share of shared memory.
  struct alignas(128) Shared {
    char ring[kStages][kStageBytes];
    PieceList pieces;
  };
};

// The stages of a warp, with copies under way into all but one of them.
template <typename S>
class Ring {
 public:
  __device__ Ring(typename S::Loader& loader, typename S::Shared& shared)
      : loader_(loader), shared_(shared) {}

  __device__ void Begin(int num_pieces) {
    loader_.Begin(shared_.pieces, num_pieces);
    unfilled_ = S::kStages - 1;
  }

  // Gives `rows` the tiles of the next piece. One loop also fills the ring: a second copy of the
  // loader's code would cost a short call half a microsecond in the instruction cache.
  __device__ void Walk(const Plan& plan, attention::KeyRange keys, typename S::Rows& rows,
                       const IndexGuard& guard) {
#pragma unroll 1
    for (int key = keys.begin - unfilled_ * kTileKeys; key < keys.end; key += kTileKeys) {
      __syncthreads();  // Only for speed.
      loader_.CopyNext(SharedAddress(shared_.ring[stage_]), guard);
      CpAsyncCommit();
      stage_ = stage_ + 1 < S::kStages ? stage_ + 1 : 0;
      if (key < keys.begin) continue;
      CpAsyncWait<S::kStages - 1>();
      __syncwarp();  // Every lane's copies have landed.
      rows.Attend(shared_.ring[stage_], key, plan.has_extras);
      __syncwarp();  // Every lane has read the stage that is filled next.
    }
    unfilled_ = 0;
  }

 private:
  typename S::Loader& loader_;
  typename S::Shared& shared_;
  int stage_ = 0;
  int unfilled_ = 0;
};

template <typename S>
__global__ void __launch_bounds__(kMaxBlockWarps* kWarpSize)
    DecodeKernel(const __grid_constant__ Attention::Args args, const __grid_constant__ Plan plan,
                 SplitResults splits, IndexGuard guard) {
  extern __shared__ __align__(128) char decode_shared[];
  auto& shared = reinterpret_cast<typename S::Shared*>(decode_shared)[threadIdx.y];
  const auto column_number = static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  const auto worker = static_cast<int>(blockIdx.y);
  const Column column(args, column_number);
  typename S::Loader loader(args, plan, column.kv_head);
  Ring<S> ring(loader, shared);
  if (column_number == 0) PrefetchIndices(args, worker * kWarpSize + static_cast<int>(threadIdx.x));
  Run run(args, plan, worker);
  GuessedSequences guesses;
  int num_pieces = 0;
  if (plan.guesses_keys) {
    run.Start<GuessedSequences>();
    num_pieces = run.List(guesses, column.first_query, shared.pieces);
    if (num_pieces > 0) PrefetchFirstKeys<S::kBytes>(args, plan, shared.pieces[0], column.kv_head);
  }
  WaitForPreviousKernel();
  bool is_listed = plan.guesses_keys && plan.has_only_lengths && !run.searches();
  if (is_listed) {
    // The first page ids load together with the lengths.
    ring.Begin(num_pieces);
    is_listed = __all_sync(kAllLanes, guesses.Holds(args));
  }
  if (!is_listed) run.Start<StoredSequences>();

  // Of the sequences that start in a worker only the last can be split. So the merge's list can
  // have an entry for each worker or for each sequence, whichever are fewer.
  const bool has_splits = splits.max_parts() > 0;
  const bool lists_by_worker = args.batch > gridDim.y;
  const bool lists_sequences = column_number == 0 && threadIdx.x == 0;
  if (lists_sequences && lists_by_worker && has_splits) splits.sequence(worker).num_parts = 0;
#pragma unroll 1
  for (; is_listed || run.has_pieces(); is_listed = false) {
    if (!is_listed) {
      __syncwarp();  // Every lane has read the list before.
      num_pieces = run.List(StoredSequences(), column.first_query, shared.pieces);
      ring.Begin(num_pieces);
    }
    // Any earlier, the next kernel's blocks would crowd onto the first multiprocessors to come
    // free, and its prefetches would delay the first loads of this one.
    AllowNextKernel();
#pragma unroll 1
    for (int i = 0; i < num_pieces; ++i) {
      const Piece& piece = shared.pieces[i];
      const attention::Sequence& sequence = piece.sequence;
      const auto number = [&] {
        return lists_by_worker ? run.FirstWorker(piece) : static_cast<int>(sequence.index);
      };
      if (column.first_query < sequence.num_queries) {
        typename S::Rows rows(args, sequence, column);
        ring.Walk(plan, piece.keys, rows, guard);
        rows.Finish(loader.MetBadPage(i));
        if (run.Starts(piece) && run.Ends(piece)) {
          rows.WriteOutput();
        } else {
          // Adding its number keeps a sequence's parts apart from those of the one before it.
          rows.WritePart(splits, worker + number());
        }
      }
      if (!lists_sequences || !run.Starts(piece)) continue;
      guard.Report(sequence.bad);
      if (!has_splits) continue;
      splits.sequence(number()) = {sequence, worker + number(), run.LastWorker(piece) - worker + 1};
    }
  }
}

}  // namespace infini::ops::gpu::decode
