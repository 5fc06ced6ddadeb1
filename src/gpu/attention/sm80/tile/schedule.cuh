#pragma once

// How the prefill kernels cut attention into tiles, and in which order they take them.
//
// A strip is a run of queries of one head. The strips that share a sequence's KV head form a
// stream, ordered by position and then by head. A tile is a few consecutive strips, which read the
// same keys once: with grouped heads it spans few positions, so little of a causal tile is masked.
//
// Tiles are numbered by tickets. Streams go in sections whose keys and values fit the L2 together,
// and within a section the last (longest, if causal) tiles go first, to even out the finish.

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/strided.h"
#include "gpu/base/index_guard.h"
#include "gpu/base/scan.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

struct Strip {
  int head;
  int first_query;  // May lie past the end of the sequence.
};

struct Tile {
  attention::Sequence sequence;
  attention::KeyRange keys;  // Those that any query of the tile sees.
  int kv_head;
  int first_strip;
  bool has_bad_page;  // Set on the way; its rows then end as zeros.
};

// Where the search through a ragged batch stands. Tickets only grow, so it never turns back.
struct Cursor {
  int64_t sequence = 0;
  int64_t ticket = 0;  // That sequence's first.
};

__device__ __forceinline__ attention::Sequence ResolveAndReport(const Attention::Args& args,
                                                                const IndexGuard& guard,
                                                                int64_t index) {
  const attention::Sequence sequence = args.Resolve(index);
  guard.Report(sequence.bad);
  return sequence;
}

// The most tiles that a call can have, which is exact for a dense batch. Nothing if their tickets
// might not fit an `int`.
inline std::optional<int> MostTiles(const Attention::Args& args, int strip_queries,
                                    int strips_per_tile) {
  constexpr double kMaxStrips = 1 << 30;
  const int64_t runs_each = CeilDiv<int64_t>(args.max_queries, strip_queries);
  const int64_t ragged_runs = args.query_tokens / strip_queries + args.batch;
  const double runs = args.query_offsets ? static_cast<double>(ragged_runs)
                                         : static_cast<double>(args.batch) * runs_each;
  if (runs * args.num_heads > kMaxStrips) return std::nullopt;
  const int64_t streams = args.batch * args.num_kv_heads;
  const int64_t strips = static_cast<int64_t>(runs) * args.num_heads;
  const int64_t tiles_each = CeilDiv<int64_t>(runs_each * args.group_size(), strips_per_tile);
  return static_cast<int>(std::min(streams * tiles_each, strips / strips_per_tile + streams));
}

struct Place {
  int stream;
  int tile;
};

// From a ticket to its place among streams of equally many tiles.
class TileOrder {
 public:
  explicit TileOrder(const Attention::Args& args) {
    // A third of an H100's L2, whose two halves each keep their own copy.
    constexpr int64_t kSectionBytes = 16 << 20;
    const auto key_bytes =
        static_cast<int64_t>(kDataTypeToSize.at(args.kv_dtype)) * (args.head_dim + args.value_dim);
    section_streams_ = std::max<int64_t>(kSectionBytes / (key_bytes * args.max_keys + 1), 1);
  }

  // Counts from the end, so that the section which is not full comes first.
  __device__ __forceinline__ Place PlaceOf(int ticket, unsigned streams, unsigned tiles) const {
    const unsigned from_end = streams * tiles - 1 - ticket;
    unsigned first_stream = 0;
    if (streams > section_streams_)
      first_stream = from_end / (tiles * section_streams_) * section_streams_;
    const unsigned width = min(section_streams_, streams - first_stream);
    const unsigned within = from_end - first_stream * tiles;
    return {static_cast<int>(first_stream + within % width), static_cast<int>(within / width)};
  }

 private:
  unsigned section_streams_;
};

template <int kStripQueries>
class Schedule {
 public:
  // Nothing if the tickets would not fit an `int`.
  static std::optional<Schedule> Plan(const Attention::Args& args, int strips_per_tile) {
    const std::optional<int> max_tiles = MostTiles(args, kStripQueries, strips_per_tile);
    if (!max_tiles) return std::nullopt;
    return Schedule(args, strips_per_tile, *max_tiles);
  }

  // Exact for a dense batch.
  __host__ __device__ int max_tiles() const { return max_tiles_; }

  // Called by a whole warp, of which one lane writes `tile`. False past the last ticket.
  __device__ __forceinline__ bool Find(const Attention::Args& args, const IndexGuard& guard,
                                       int ticket, Cursor& cursor, Tile& tile) const {
    const int lane = threadIdx.x % 32;
    if (!args.query_offsets) {
      if (ticket >= max_tiles_) return false;
      const Place place = order_.PlaceOf(ticket, static_cast<int>(args.batch) * args.num_kv_heads,
                                         TilesPerStream(args.max_queries));
      if (lane == 0) {
        Describe(args, ResolveAndReport(args, guard, place.stream / args.num_kv_heads),
                 place.stream % args.num_kv_heads, place.tile, tile);
      }
      return true;
    }
    for (; cursor.sequence < args.batch; cursor.sequence += 32) {
      attention::Sequence sequence;
      if (cursor.sequence + lane < args.batch) {
        sequence = ResolveAndReport(args, guard, cursor.sequence + lane);
      }
      const int tiles = TilesPerStream(sequence.num_queries);
      const int64_t tickets = int64_t{tiles} * args.num_kv_heads;
      const int64_t end = cursor.ticket + WarpInclusiveSum(tickets);
      if (ticket < end && ticket >= end - tickets) {
        const Place place =
            order_.PlaceOf(static_cast<int>(ticket - (end - tickets)), args.num_kv_heads, tiles);
        Describe(args, sequence, place.stream, place.tile, tile);
      }
      if (__any_sync(kAllLanes, ticket < end)) return true;
      cursor.ticket = __shfl_sync(kAllLanes, end, 31);
    }
    return false;
  }

  __device__ __forceinline__ Strip StripOf(const Tile& tile, int index) const {
    const unsigned strip = tile.first_strip + index;
    return {static_cast<int>(tile.kv_head * group_size_ + strip % group_size_),
            static_cast<int>(strip / group_size_ * kStripQueries)};
  }

 private:
  Schedule(const Attention::Args& args, int strips_per_tile, int max_tiles)
      : order_(args),
        strips_per_tile_(strips_per_tile),
        group_size_(args.group_size()),
        max_tiles_(max_tiles) {}

  __device__ __forceinline__ int TilesPerStream(int queries) const {
    const unsigned strips = (queries + kStripQueries - 1) / kStripQueries * group_size_;
    return (strips + strips_per_tile_ - 1) / strips_per_tile_;
  }

  __device__ __forceinline__ void Describe(const Attention::Args& args,
                                           const attention::Sequence& sequence, int kv_head,
                                           int index, Tile& tile) const {
    const unsigned first_strip = index * strips_per_tile_;
    const int first = first_strip / group_size_ * kStripQueries;
    const int end = ((first_strip + strips_per_tile_ - 1) / group_size_ + 1) * kStripQueries;
    tile = {sequence, args.VisibleKeys(sequence, first, min(end, sequence.num_queries) - 1),
            kv_head, static_cast<int>(first_strip), false};
  }

  TileOrder order_;
  unsigned strips_per_tile_;
  unsigned group_size_;
  int max_tiles_;
};

}  // namespace infini::ops::gpu::prefill
