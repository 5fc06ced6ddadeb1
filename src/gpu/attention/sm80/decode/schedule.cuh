#pragma once

// How the decode kernel deals keys to warps, on the device, from the lengths of the moment.
//
// The key tiles of all sequences are laid end to end, and every worker takes an equal run of them:
// part of a long sequence, or many short ones.

#include <cstdint>

#include "core/strided.h"
#include "gpu/base/items.cuh"
#include "gpu/base/scan.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::decode {

constexpr int kTileKeys = 16;
// Starting on a sequence and writing its output take as long as this, even if it has no keys.
constexpr int kLeastTiles = 2;

INFINI_OPS_HOST_DEVICE int TilesFor(int num_keys) {
  return attention::Max(static_cast<int>(CeilDiv<unsigned>(num_keys, kTileKeys)), kLeastTiles);
}

// What the host works out. On an H100 an instruction before the first load of K costs about 1.5 ns,
// in a call of a few µs.
struct Plan {
  Divisor num_workers;
  Divisor page_size;
  bool has_only_lengths;  // No offsets, entry ids or left pads.
  bool has_extras;        // A soft cap, ALiBi or a mask.
  bool guesses_keys;      // See prefetch.cuh.
};

// A worker's part of one sequence.
struct Piece {
  attention::Sequence sequence;
  attention::KeyRange keys;  // Reversed if the piece lies past the last key.
  bool is_first;
  bool is_last;
};

// For `Pieces`, once the previous kernel has ended.
struct CheckedSequences {
  __device__ static attention::Sequence At(const Attention::Args& args, const Plan& plan,
                                           int index) {
    if (!plan.has_only_lengths) return args.Resolve(index);
    // The same rules, with the tests for what is absent folded away.
    Attention::Args plain = args;
    plain.query_offsets = plain.key_offsets = plain.kv_entry_ids = plain.left_pads = {};
    return plain.Resolve(index);
  }
};

// The pieces of one worker. Every warp works them out for itself, with all its lanes.
template <typename Sequences>
class Pieces {
 public:
  __device__ Pieces(const Attention::Args& args, const Plan& plan, int worker)
      : args_(args), plan_(plan), worker_(worker), batch_(static_cast<int>(args.batch)) {
    if (batch_ > 1) FindRun();
  }

  __device__ bool Next(Piece& piece) {
#pragma unroll 1
    while (index_ < batch_ && end_ < run_begin_ + run_size_) {
      piece.sequence = Sequences::At(args_, plan_, index_++);
      const attention::KeyRange visible = args_.VisibleKeys(piece.sequence);
      begin_ = end_;
      end_ += TilesFor(visible.end - visible.begin);
      if (batch_ == 1) {
        // A lone sequence needs no scan. Every worker gets a piece, as the merge assumes.
        SetRun(end_);
        end_ = run_size_ * static_cast<int>(plan_.num_workers.value());
      }
      if (end_ <= run_begin_) continue;

      const int first_tile = attention::Max(run_begin_ - begin_, 0);
      const int end_tile = attention::Min(run_begin_ + run_size_, end_) - begin_;
      piece.keys = {visible.begin + first_tile * kTileKeys,
                    attention::Min(visible.begin + end_tile * kTileKeys, visible.end)};
      piece.is_first = first_tile == 0;
      piece.is_last = end_ <= run_begin_ + run_size_;
      return true;
    }
    return false;
  }

  // The workers that have the first and the last piece of the current sequence.
  __device__ int first_worker() const { return begin_ / run_size_; }
  __device__ int last_worker() const { return (end_ - 1) / run_size_; }

 private:
  __device__ void SetRun(int total_tiles) {
    run_size_ = static_cast<int>(plan_.num_workers.Quotient(total_tiles - 1)) + 1;
    run_begin_ = worker_ * run_size_;
  }

  // Each lane sums a range of sequences. The ranges that end before the run are then skipped.
  __device__ void FindRun() {
    const auto lane = static_cast<int>(threadIdx.x);
    const auto per_lane = static_cast<int>(CeilDiv<unsigned>(batch_, kWarpSize));
    int own = 0;
#pragma unroll 1
    for (int i = lane * per_lane; i < attention::Min((lane + 1) * per_lane, batch_); ++i) {
      const attention::KeyRange keys = args_.VisibleKeys(Sequences::At(args_, plan_, i));
      own += TilesFor(keys.end - keys.begin);
    }
    SetRun(__reduce_add_sync(kAllLanes, own));
    const bool is_before = WarpInclusiveSum(own) <= run_begin_;
    index_ = __popc(__ballot_sync(kAllLanes, is_before)) * per_lane;
    end_ = __reduce_add_sync(kAllLanes, is_before ? own : 0);
  }

  const Attention::Args& args_;
  const Plan& plan_;
  const int worker_;
  const int batch_;
  int run_begin_ = 0;
  int run_size_ = 1;
  int index_ = 0;  // Of the next sequence.
  int begin_ = 0;  // The tiles of the current one.
  int end_ = 0;
};

}  // namespace infini::ops::gpu::decode
