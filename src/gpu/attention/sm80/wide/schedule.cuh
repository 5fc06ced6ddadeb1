#pragma once

// How the kernels for wide heads deal their work, on the device, from the lengths of the moment.
//
// A band is a run of a sequence's queries, with all their heads. The key blocks of all bands are
// laid end to end, and every worker takes an equal run of them: part of a long band, or many short
// ones. A worker is a row of the grid, with one thread block for each tile of 64 of a band's rows.

#include <cstdint>

#include "core/strided.h"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "gpu/base/scan.cuh"
#include "gpu/base/sm80/accumulator.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::wide {

inline constexpr int kTileRows = 64;
inline constexpr int kBlockKeys = 64;

// What the host works out.
struct Plan {
  Divisor group_size{1};
  Divisor band_tiles{1};  // Of one KV head.
  int band_queries = 1;
  int cluster_size = 1;  // 1, or 2 tiles that each fetch half of their keys for both.
  int box_keys = 1;      // The keys in one copy, which never crosses a page. A power of two.
  int least_run = 1;     // Shorter runs would cost more to merge than they save.
  // Of the bands that start in a worker only the last can be split, so the worker can name it. If
  // not, each sequence is one band.
  bool lists_by_worker = false;
  // Each sequence is one band, and nothing but its length says which keys that sees. On an H100
  // an instruction before the first copy costs about 3 ns.
  bool is_simple = false;
  unsigned most_keys = 0;  // That a sequence can address.
};

// This thread block's rows of every band, which are (query, head) pairs of one KV head.
struct RowTile {
  __device__ explicit RowTile(const Plan& plan)
      : kv_head(static_cast<int>(plan.band_tiles.Quotient(blockIdx.x))),
        first_row(
            (static_cast<int>(blockIdx.x) - kv_head * static_cast<int>(plan.band_tiles.value())) *
            kTileRows) {}

  // Its query counts from the band's first.
  __device__ prefill::QueryHead At(const Plan& plan, int row) const {
    const auto query = static_cast<int>(plan.group_size.Quotient(first_row + row));
    return {query, first_row + row + (kv_head - query) * static_cast<int>(plan.group_size.value())};
  }

  // Of a lane whose warp has the 16 rows from `row` on.
  __device__ prefill::LaneRows OfLane(const Plan& plan, int row) const {
    return {{At(plan, row + prefill::LaneRow(0)), At(plan, row + prefill::LaneRow(1))}};
  }

  int kv_head;
  int first_row;
};

// A worker's part of one band.
struct Piece {
  static constexpr int kWholeBand = -1;

  __device__ int end_key() const { return min(visible.end, first_key + num_blocks * kBlockKeys); }

  attention::Sequence band;     // As a sequence with only its queries.
  attention::KeyRange visible;  // To any of them.
  int queries_before = 0;       // In the sequence.
  int first_key = 0;
  int num_blocks = 0;        // 0 after the last piece. A band that sees no key has one, all hidden.
  int part = kWholeBand;     // In `SplitResults`.
  bool is_only_band = true;  // Of its sequence, so no later piece reads its keys.
  bool has_bad_page = false;  // Set on the way; its rows then end as zeros.
};

// The pieces of this thread block's worker. A warp works them out with all its lanes.
class Scheduler {
 public:
  // Each lane sums a range of sequences. The search goes on in the range where the run starts.
  __device__ __forceinline__ Scheduler(const Attention::Args& args, const Plan& plan)
      : args_(args), plan_(plan) {
    const auto batch = static_cast<int>(args.batch);
    const auto per_lane = static_cast<int>(CeilDiv<unsigned>(batch, kWarpSize));
    int64_t own = 0;
#pragma unroll 1
    for (int index = Lane() * per_lane; index < min((Lane() + 1) * per_lane, batch); ++index) {
      own += plan.is_simple ? SimpleBlocks(index) + kBandCost : CostOf(args.Resolve(index));
    }
    const int64_t through = WarpInclusiveSum(own);
    total_ = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    if (total_ < int64_t{workers_} * plan.least_run) {
      workers_ = max(static_cast<int>(total_) / plan.least_run, 1);
    }
    if (blockIdx.y >= workers_) return;
    const int64_t bound = Divide(total_ * (blockIdx.y + Lane() % 2), workers_);
    run_begin_ = __shfl_sync(kAllLanes, bound, 0);
    run_end_ = __shfl_sync(kAllLanes, bound, 1);
    const int first_lane = __popc(__ballot_sync(kAllLanes, through <= run_begin_));
    next_ = __shfl_sync(kAllLanes, through - own, first_lane);
    index_ = first_lane * per_lane;
  }

  // False after the last piece.
  __device__ __forceinline__ bool Next(Piece& piece) {
#pragma unroll 1
    while (next_ < run_end_) {
      if (!(plan_.is_simple ? PassSimpleBand(piece) : PassBands(piece))) continue;
      const int64_t end = next_ - kBandCost, first = attention::Max(begin_, run_begin_);
      piece.first_key += static_cast<int>(first - begin_) * kBlockKeys;
      piece.num_blocks = static_cast<int>(attention::Min(end, run_end_) - first);
      // Adding its number keeps a band's parts apart from those of the one before it.
      if (begin_ < run_begin_ || end > run_end_) piece.part = worker() + NumberOf(piece);
      return true;
    }
    return false;
  }

  // Lists the band of the latest piece for the merge, if it starts in this worker.
  __device__ __forceinline__ void List(const Piece& piece, const SplitResults& splits) const {
    if (begin_ < run_begin_) return;
    const int parts =
        piece.part == Piece::kWholeBand ? 1 : WorkerAt(next_ - kBandCost - 1) - worker() + 1;
    splits.sequence(NumberOf(piece)) = {piece.band, piece.part, parts};
  }

 private:
  // Loading a band's queries and storing its output take as long as this many blocks of keys.
  static constexpr int kBandCost = 1;

  __device__ static int worker() { return static_cast<int>(blockIdx.y); }

  __device__ __forceinline__ Piece WholeBand(const attention::Sequence& sequence,
                                             int first_query) const {
    Piece piece{sequence};
    piece.queries_before = first_query;
    piece.band.first_query += first_query;
    piece.band.diagonal += first_query;
    piece.band.num_queries = min(sequence.num_queries - first_query, plan_.band_queries);
    piece.visible = args_.VisibleKeys(piece.band);
    piece.first_key = piece.visible.begin & -plan_.box_keys;
    piece.num_blocks = max(CeilDiv<unsigned>(piece.visible.end - piece.first_key, kBlockKeys), 1U);
    piece.is_only_band = sequence.num_queries <= plan_.band_queries;
    return piece;
  }

  __device__ __forceinline__ int64_t CostOf(const attention::Sequence& sequence) const {
    int64_t cost = 0;
    int query = 0;
#pragma unroll 1
    do {
      cost += WholeBand(sequence, query).num_blocks + kBandCost;
      query += plan_.band_queries;
    } while (query < sequence.num_queries);
    return cost;
  }

  // It checks nothing: a bad length gets too many blocks, which are all hidden.
  __device__ __forceinline__ int SimpleBlocks(int index) const {
    auto keys = static_cast<unsigned>(args_.max_keys);
    if (args_.key_lengths) {
      keys = min(static_cast<unsigned>(args_.key_lengths.At(index)) + args_.appended_keys,
                 plan_.most_keys);
    }
    return static_cast<int>(max(CeilDiv<unsigned>(keys, kBlockKeys), 1U));
  }

  // Moves past a band. True if it reaches into the run.
  __device__ __forceinline__ bool Pass(int blocks) {
    begin_ = next_;
    next_ += blocks + kBandCost;
    return begin_ + blocks > run_begin_;
  }

  __device__ __forceinline__ bool PassSimpleBand(Piece& piece) {
    const int index = index_++;
    if (!Pass(SimpleBlocks(index))) return false;
    // The same rules, with the tests for what is absent folded away.
    Attention::Args plain = args_;
    plain.query_offsets = plain.key_offsets = plain.kv_entry_ids = plain.left_pads = {};
    piece = {plain.Resolve(index)};
    piece.visible.end = piece.band.num_keys;
    return true;
  }

  // Up to the first that reaches into the run, or the last of the sequence.
  __device__ __forceinline__ bool PassBands(Piece& piece) {
    const attention::Sequence sequence = args_.Resolve(index_);
    bool is_found = false;
#pragma unroll 1
    do {
      piece = WholeBand(sequence, query_);
      is_found = Pass(piece.num_blocks);
      query_ += plan_.band_queries;
    } while (!is_found && query_ < sequence.num_queries && next_ < run_end_);
    if (query_ >= sequence.num_queries) {
      ++index_;
      query_ = 0;
    }
    return is_found;
  }

  __device__ __forceinline__ static int64_t Divide(uint64_t dividend, uint64_t divisor) {
    return static_cast<int64_t>(dividend / divisor);
  }

  __device__ __forceinline__ int NumberOf(const Piece& piece) const {
    if (!plan_.lists_by_worker) return static_cast<int>(piece.band.index);
    return begin_ < run_begin_ ? WorkerAt(begin_) : worker();
  }

  __device__ __forceinline__ int WorkerAt(int64_t position) const {
    return static_cast<int>(Divide((position + 1) * workers_ - 1, total_));
  }

  const Attention::Args& args_;
  const Plan& plan_;
  unsigned workers_ = gridDim.y;  // Those that get a run.
  int64_t total_ = 0;
  int64_t run_begin_ = 0;
  int64_t run_end_ = 0;
  int64_t begin_ = 0;  // Where the latest band starts.
  int64_t next_ = 0;   // Where the next one does,
  int index_ = 0;      // its sequence,
  int query_ = 0;      // and its first query.
};

// Calls `take(piece)` for each piece of this thread block's worker, and keeps the list for the
// merge. Whole warps call, among them the first.
template <typename Take>
__device__ __forceinline__ void DealPieces(const Attention::Args& args, const Plan& plan,
                                           const SplitResults& splits, const IndexGuard& guard,
                                           Take take) {
  const bool lists = blockIdx.x == 0 && threadIdx.x == 0 && gridDim.y > 1;
  if (lists && plan.lists_by_worker) splits.sequence(blockIdx.y).num_parts = 0;
  Scheduler scheduler(args, plan);
#pragma unroll 1
  for (Piece piece; scheduler.Next(piece);) {
    take(piece);
    guard.Report(piece.band.bad);
    if (lists) scheduler.List(piece, splits);
  }
}

}  // namespace infini::ops::gpu::wide
