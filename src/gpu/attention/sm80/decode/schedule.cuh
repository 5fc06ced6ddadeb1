#pragma once

// How the decode kernel deals keys to warps, on the device, from the lengths of the moment.
//
// The key tiles of all sequences are laid end to end, and every worker takes an equal run of them:
// part of a long sequence, or many short ones. If the host knows that there are many sequences and
// all are short, every worker takes as many whole ones instead, which spares the search and the
// merge.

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
  int most_visible_keys;  // Of one sequence, whatever its length.
  int whole_sequences;    // For each worker; 0 if they share out the tiles.
  bool has_only_lengths;  // No offsets, entry ids or left pads.
  bool has_extras;        // A soft cap, ALiBi or a mask.
  bool guesses_keys;      // See prefetch.cuh.
};

// A worker's part of one sequence.
struct Piece {
  attention::Sequence sequence;
  attention::KeyRange keys = {};
  int begin_tile = 0;  // Of the whole sequence, among those of all.
  int end_tile = 0;
};

// The pieces that a warp finds at a time, one with each lane.
using PieceList = Piece[kWarpSize];

// Where `Run` gets the sequences from, once the previous kernel has ended.
struct StoredSequences {
  __device__ static attention::Sequence At(const Attention::Args& args, const Plan& plan,
                                           int index) {
    if (!plan.has_only_lengths) return args.Resolve(index);
    // The same rules, with the tests for what is absent folded away.
    Attention::Args plain = args;
    plain.query_offsets = plain.key_offsets = plain.kv_entry_ids = plain.left_pads = {};
    return plain.Resolve(index);
  }

  // At least as many as the sequence has. Without checks, several loads can go together.
  __device__ static uint64_t CountKeys(const Attention::Args& args, int index) {
    uint64_t keys = args.max_keys;
    if (args.key_lengths) {
      keys = static_cast<uint64_t>(args.key_lengths.At(index)) + args.appended_keys;
    } else if (args.key_offsets) {
      keys = static_cast<uint64_t>(args.key_offsets.At(index + 1)) - args.key_offsets.At(index);
    }
    return args.left_pads ? keys - args.left_pads.At(index) : keys;
  }
};

// The tiles of one worker. Every warp works them out for itself, with all its lanes.
class Run {
 public:
  __device__ Run(const Attention::Args& args, const Plan& plan, int worker)
      : args_(args), plan_(plan), worker_(worker), batch_(static_cast<int>(args.batch)) {}

  // Goes to within one list of the first piece.
  template <typename Sequences>
  __device__ void Start() {
    // A whole sequence counts as one tile. Without a search, `List` places the run.
    size_ = attention::Max(plan_.whole_sequences, 1);
    begin_ = index_ = tile_ = worker_ * plan_.whole_sequences;
    if (searches()) Search<Sequences>();
  }

  // Whether its tiles depend on more sequences than one list reads.
  __device__ bool searches() const { return plan_.whole_sequences == 0 && batch_ > kWarpSize; }

  __device__ bool has_pieces() const { return index_ < batch_ && tile_ < begin_ + size_; }

  // The sequence that this lane reads for the next list.
  __device__ int own_index() const { return attention::Min(index_ + lane_, batch_ - 1); }

  // Finds the next pieces, and gives their number. Those of too few queries get no keys.
  template <typename Sequences>
  __device__ int List(Sequences&& sequences, int first_query, PieceList& pieces) {
    Piece piece{sequences.At(args_, plan_, own_index())};
    const attention::KeyRange visible = args_.VisibleKeys(piece.sequence);
    int tiles = TilesFor(visible.end - visible.begin);
    if (plan_.whole_sequences > 0) {
      tiles = 1;
    } else if (searches()) {
      tiles = TilesOf(sequences.CountKeys(args_, own_index()));
    }
    unsigned listed = 1;
    if (batch_ == 1) {
      // A lone sequence needs no scan. Every worker gets a piece, as the merge assumes.
      Place(tiles);
      piece.end_tile = size_ * static_cast<int>(plan_.num_workers.value());
    } else {
      listed = Scan(index_ + lane_ < batch_ ? tiles : 0, piece);
    }
    if (first_query < piece.sequence.num_queries) piece.keys = KeysOf(visible, piece.begin_tile);
    if ((listed >> lane_ & 1) != 0) pieces[lane_ + 1 - __ffs(static_cast<int>(listed))] = piece;
    __syncwarp();
    index_ += kWarpSize;
    return __popc(listed);
  }

  __device__ bool Starts(const Piece& piece) const { return piece.begin_tile >= begin_; }
  __device__ bool Ends(const Piece& piece) const { return piece.end_tile <= begin_ + size_; }

  // The workers that have the first and the last piece of a sequence.
  __device__ int FirstWorker(const Piece& piece) const { return piece.begin_tile / size_; }
  __device__ int LastWorker(const Piece& piece) const { return (piece.end_tile - 1) / size_; }

 private:
  __device__ int TilesOf(uint64_t keys) const {
    return TilesFor(static_cast<int>(attention::Min<uint64_t>(keys, plan_.most_visible_keys)));
  }

  __device__ void Place(int total_tiles) {
    size_ = static_cast<int>(plan_.num_workers.Quotient(total_tiles - 1)) + 1;
    begin_ = worker_ * size_;
  }

  // Each lane sums a range of sequences. The search goes on within the range where the run begins.
  template <typename Sequences>
  __device__ void Search() {
#pragma unroll 1
    for (int count = batch_; count > kWarpSize;) {
      const auto per_lane = static_cast<int>(CeilDiv<unsigned>(count, kWarpSize));
      int own = 0;
#pragma unroll 2
      for (int i = lane_ * per_lane; i < attention::Min((lane_ + 1) * per_lane, count); ++i) {
        own += TilesOf(Sequences::CountKeys(args_, index_ + i));
      }
      if (count == batch_) Place(__reduce_add_sync(kAllLanes, own));
      const bool is_before = tile_ + WarpInclusiveSum(own) <= begin_;
      const int skipped = __popc(__ballot_sync(kAllLanes, is_before)) * per_lane;
      tile_ += __reduce_add_sync(kAllLanes, is_before ? own : 0);
      index_ += skipped;
      count = attention::Min(per_lane, count - skipped);
    }
  }

  // Lays the lanes' sequences end to end. Gives the lanes whose sequences reach into the run.
  __device__ unsigned Scan(int tiles, Piece& piece) {
    piece.end_tile = tile_ + WarpInclusiveSum(tiles);
    piece.begin_tile = piece.end_tile - tiles;
    tile_ += __reduce_add_sync(kAllLanes, tiles);
    if (plan_.whole_sequences == 0 && !searches()) Place(tile_);
    return __ballot_sync(kAllLanes,
                         tiles > 0 && piece.end_tile > begin_ && piece.begin_tile < begin_ + size_);
  }

  __device__ attention::KeyRange KeysOf(attention::KeyRange visible, int begin_tile) const {
    using attention::Max, attention::Min;
    if (plan_.whole_sequences > 0) return visible;
    const int tiles = TilesFor(visible.end - visible.begin);
    const auto key_at = [&](int tile) {
      return Min(visible.begin + Min(Max(tile - begin_tile, 0), tiles) * kTileKeys, visible.end);
    };
    return {key_at(begin_), key_at(begin_ + size_)};
  }

  const Attention::Args& args_;
  const Plan& plan_;
  const int lane_ = static_cast<int>(threadIdx.x);
  const int worker_;
  const int batch_;
  int begin_ = 0;
  int size_ = 1;
  int index_ = 0;  // The first sequence of the next list,
  int tile_ = 0;   // and its first tile.
};

}  // namespace infini::ops::gpu::decode
