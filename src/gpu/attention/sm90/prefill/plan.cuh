#pragma once

// How the Hopper prefill kernel deals out a batch whose lengths only the device knows.
//
// Most tiles are drawn whole, by ticket. But a tile that is long beside a cluster's due would end
// long after the others. Such tiles are laid end to end and cut into equal shares, as in stream-K,
// and the first tickets stand for these shares. They take only their part of the clusters, so that
// a prompt, which is bound by arithmetic, runs beside decodes, which are bound by memory.
//
// Every block makes the same plan for itself, from the lengths alone. So a call always splits its
// tiles in the same places, whichever cluster draws which ticket.

#include <cmath>
#include <cstdint>

#include "core/strided.h"
#include "gpu/attention/sm90/prefill/params.cuh"
#include "gpu/base/reduce.cuh"
#include "gpu/base/sm90/ptx.cuh"

namespace infini::ops::gpu::prefill {

// Lengths are in units of time. These were measured on an H100.
inline constexpr int kStepLength = 8;       // One block of keys.
inline constexpr int kLoneStepLength = 6;   // The same, if only one consumer has rows.
inline constexpr int kTileStartLength = 8;  // Starting a tile and storing it.
inline constexpr int kSplitLength = 24;     // Storing parts and merging them. No share is shorter.
// Longer tiles count as this long, which keeps the sum of the shares in an `int`.
inline constexpr int kMaxTileLength = 1 << 16;

// A `Sequence` in few registers.
struct SequenceSummary {
  __device__ static SequenceSummary Of(const attention::Sequence& sequence) {
    return {static_cast<int>(sequence.first_query),
            static_cast<int>(sequence.kv_entry),
            static_cast<int>(sequence.first_key),
            sequence.num_queries,
            sequence.num_keys,
            sequence.diagonal};
  }

  __device__ attention::Sequence Expand(int index) const {
    return {index, first_query, kv_entry, first_key, num_queries, num_keys, diagonal, {}};
  }

  int first_query;
  int kv_entry;
  int first_key;
  int num_queries;
  int num_keys;
  int diagonal;
};

// One sequence and its tiles.
struct Work {
  __device__ bool IsShared(float due) const { return static_cast<float>(length * urge) > due; }

  SequenceSummary sequence;
  int tiles;
  int length;  // Their mean.
  int urge;    // They go into shares if they are longer than a cluster's due over this.
};

template <int kBlockKeys>
__device__ __forceinline__ Work WorkOf(const HopperParams& params, int index) {
  const attention::Sequence sequence = ResolveAndReport(params.args, params.guard, index);
  const Cut cut = params.tiling.CutOf(sequence.num_queries);
  Work work = {SequenceSummary::Of(sequence), cut.streams * cut.tiles, 0, 0};
  if (params.max_shares == 1 || work.tiles == 0) return work;
  const auto keys_of = [&](int query) {
    const attention::KeyRange keys = params.args.VisibleKeys(sequence, query);
    return static_cast<unsigned>(keys.end - keys.begin);
  };
  const unsigned first = keys_of(0), last = keys_of(sequence.num_queries - 1);
  const auto steps = static_cast<int>(CeilDiv<unsigned>(first + last, 2 * kBlockKeys));
  const int step_length = cut.strips == 1 ? kLoneStepLength : kStepLength;
  work.length = min(steps * step_length + kTileStartLength, kMaxTileLength);
  // Shares suppose that the tiles of a sequence are alike, which those of a fresh prompt are not.
  if (cut.tiles > 1 && 2 * min(first, last) < max(first, last)) return work;
  // Whole tiles of one stream meet in the L2, which shares do not. If there is room for only a few
  // shares, they must still be shorter than the tiles that they replace.
  const bool has_all_shares = params.parts.blocks() == static_cast<int>(gridDim.x);
  work.urge = 1;
  if (has_all_shares) work.urge = cut.tiles > 1 ? 4 : 16;
  return work;
}

// A sequence, and where it starts in the shares or in the tickets for whole tiles. Only offsets
// that are out of order can make that wrap around, and then it is merely wrong.
struct SequenceStart {
  int index;
  unsigned position;
};

// In shared memory. Each of the block's warps sums up one run of the sequences.
template <int kWarps, int kBlockKeys>
class Plan {
 public:
  // `Start` leaves the work of a batch up to this size in `works`.
  static constexpr int kKeptWorks = 32 * kWarps;

  // The whole block calls this,
  __device__ __forceinline__ void Start(const HopperParams& params, Work* works) {
    if (params.max_shares > 1) SumUpRuns(params, works);
  }

  // and then its first warp this. Only that warp may read the plan.
  __device__ __forceinline__ void Finish(const HopperParams& params) {
    if (threadIdx.x == 0) {
      shares_ = 0;
      if (params.max_shares > 1) ChooseShares(params);
    }
    __syncwarp();
  }

  __device__ int shares() const { return shares_; }
  __device__ int share_length() const { return share_length_; }
  __device__ int EndOfShare(int share) const {
    return min((share + 1) * share_length_, shared_length_);
  }

  // A sequence's extent in the shares, or else in the tickets.
  __device__ __forceinline__ unsigned ExtentOf(const Work& work, bool in_shares) const {
    const bool is_shared = shares_ > 0 && work.IsShared(due_);
    if (in_shares) return is_shared ? work.tiles * work.length : 0;
    return is_shared ? 0 : work.tiles;
  }

  // The start of the run that holds `target`. Only if `max_shares` is more than 1.
  __device__ __forceinline__ SequenceStart RunOf(const HopperParams& params, unsigned target,
                                                 bool in_shares) const {
    SequenceStart start = {};
#pragma unroll 1
    for (const Run& run : runs_) {
      const unsigned tickets = run.tiles - (shares_ > 0 ? run.shared_tiles : 0);
      const unsigned end = start.position + (in_shares ? run.shared_length : tickets);
      if (target < end || start.index >= params.args.batch) break;
      start = {start.index + RunSize(params), end};
    }
    return start;
  }

 private:
  struct Run {
    unsigned tiles;
    float length;
    int shared_tiles;
    int shared_length;
    int longest_shared;
  };

  __device__ static int RunSize(const HopperParams& params) {
    return static_cast<int>(CeilDiv<unsigned>(params.args.batch, kKeptWorks)) * 32;
  }

  // The first pass finds a cluster's due, and the second what is long beside it.
  __device__ __forceinline__ void SumUpRuns(const HopperParams& params, Work* works) {
    const int lane = static_cast<int>(threadIdx.x % 32), warp = static_cast<int>(threadIdx.x / 32);
    const int run_size = RunSize(params);
    const int end = min((warp + 1) * run_size, static_cast<int>(params.args.batch));
    Work work = {};
    float due = INFINITY;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      Run run = {};
#pragma unroll 1
      for (int index = warp * run_size + lane; index < end; index += 32) {
        if (pass == 0 || run_size > 32) work = WorkOf<kBlockKeys>(params, index);
        run.tiles += work.tiles;
        run.length += static_cast<float>(work.tiles) * static_cast<float>(work.length);
        if (!work.IsShared(due)) continue;
        run.shared_tiles += work.tiles;
        run.shared_length += work.tiles * work.length;
        run.longest_shared = max(run.longest_shared, work.length);
      }
      Run& own = runs_[warp];
      if (pass == 0) {
        run.tiles = __reduce_add_sync(kAllLanes, run.tiles);
        run.length = WarpReduce(run.length, Sum());
        if (lane == 0) own = run;
        works[threadIdx.x] = work;
        FenceProxyAsync();  // TMA will overwrite them.
        __syncthreads();
        float length = 0;
#pragma unroll
        for (const Run& each : runs_) length += each.length;
        due = __fdividef(length, static_cast<float>(params.max_shares));
      } else {
        run.shared_tiles = __reduce_add_sync(kAllLanes, run.shared_tiles);
        run.shared_length = __reduce_add_sync(kAllLanes, run.shared_length);
        run.longest_shared = __reduce_max_sync(kAllLanes, run.longest_shared);
        if (lane == 0) {
          own.shared_tiles = run.shared_tiles;
          own.shared_length = run.shared_length;
          own.longest_shared = run.longest_shared;
        }
        if (threadIdx.x == 0) due_ = due;
        __syncthreads();
      }
    }
  }

  __device__ __forceinline__ void ChooseShares(const HopperParams& params) {
    int tiles = 0, length = 0, longest = 0;
#pragma unroll
    for (const Run& run : runs_) {
      tiles += run.shared_tiles;
      length += run.shared_length;
      longest = max(longest, run.longest_shared);
    }
    if (longest <= 2 * kSplitLength) return;

    const auto shared = static_cast<float>(length);
    const auto clusters = static_cast<float>(ClusterCount());
    const float all = due_ * static_cast<float>(params.max_shares);
    // With little else to run beside them, whole tiles may happen to fill the clusters evenly.
    const float more_rounds = floorf(__fdividef(tiles - 0.5F, clusters));
    const float as_whole_tiles = longest + more_rounds * __fdividef(shared, tiles);
    const float as_shares = 1.03F * __fdividef(shared, clusters) + kSplitLength;
    if (all < 1.25F * shared && as_whole_tiles <= as_shares) return;

    const auto in_proportion = static_cast<int>(ceilf(__fdividef(clusters * shared, all)));
    const unsigned shares = min(min(in_proportion, params.max_shares), length / kSplitLength);
    shared_length_ = length;
    share_length_ = static_cast<int>(CeilDiv<unsigned>(length, shares));
    shares_ = static_cast<int>(CeilDiv<unsigned>(length, share_length_));
  }

  Run runs_[kWarps];
  float due_;
  int shares_;
  int share_length_;
  int shared_length_;
};

}  // namespace infini::ops::gpu::prefill
