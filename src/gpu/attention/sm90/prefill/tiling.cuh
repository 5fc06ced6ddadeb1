#pragma once

// How the Hopper prefill kernel cuts a sequence into tiles.
//
// A strip is the 64 rows of one consumer. They are 64 queries of one head; or, packed, a few
// queries of all the heads that share a KV head, if that makes no more strips. A block takes a
// strip for each of its consumers. The two blocks of a cluster take the next strips of one KV head,
// and share its keys; or, if that would leave one of them idle, the same strips of two KV heads.

#include <cstdint>

#include "core/strided.h"
#include "gpu/attention/sm80/tile/schedule.cuh"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "gpu/attention/sm90/prefill/scoring.cuh"
#include "gpu/base/items.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

inline constexpr int kStripRows = 64;

// One block's part of a tile, or of a piece of a tile's keys. `keys.begin` starts a box of keys.
struct HopperTile : Tile {
  int strips;                    // Those of the block that are not idle.
  attention::KeyRange readable;  // Outside it, keys, values and page ids may hold anything.
  attention::KeyRange unmasked;  // Inside it, the mask changes no score.

  // Only with an fp8 cache, whose scales are on the device.
  Scoring scoring;
  float query_factor;  // On bf16 queries, as they become fp16.

  bool is_packed;
  bool shares_keys;   // With the other block of the cluster.
  bool is_read_once;  // No other tile has these keys.
  bool ends_ticket;
  int draw_key;  // The next ticket is drawn as this block is fetched; if it is -1, at once.

  // A tile that is split has one part from each of these shares. Otherwise `parts` is 1.
  int first_share;
  int parts;
};

INFINI_OPS_HOST_DEVICE unsigned CeilQuotient(unsigned number, const Divisor& divisor) {
  const auto value = static_cast<unsigned>(divisor.value());
#ifdef __CUDA_ARCH__
  return divisor.Quotient(number + value - 1);
#else
  return CeilDiv(number, value);
#endif
}

// The rows of a strip: `queries` queries, with `heads` heads of each.
struct Packing {
  Packing(int strip_heads, int group_size)
      : heads(strip_heads),
        strips_per_run(CeilDiv(group_size, strip_heads)),
        queries(kStripRows / strip_heads) {}

  INFINI_OPS_HOST_DEVICE int num_heads() const { return static_cast<int>(heads.value()); }
  INFINI_OPS_HOST_DEVICE int num_queries() const { return static_cast<int>(queries.value()); }

  INFINI_OPS_HOST_DEVICE unsigned StripsFor(unsigned all_queries) const {
    return CeilQuotient(all_queries, queries) * static_cast<unsigned>(strips_per_run.value());
  }

  __device__ __forceinline__ int FirstQuery(int strip) const {
    return static_cast<int>(strips_per_run.Quotient(strip)) * num_queries();
  }

  // Within the group.
  __device__ __forceinline__ int FirstHead(int strip) const {
    const auto run = static_cast<int>(strips_per_run.Quotient(strip));
    return (strip - run * static_cast<int>(strips_per_run.value())) * num_heads();
  }

  Divisor heads;
  Divisor strips_per_run;  // Of those that have the same queries.
  Divisor queries;
};

// The tiles of one sequence.
struct Cut {
  bool is_packed;
  bool pairs_heads;  // A stream is then two KV heads, one for each block of a cluster.
  int strips;        // Of each KV head.
  int streams;
  int tiles;  // Of each stream.
};

class Tiling {
 public:
  Tiling(const Attention::Args& args, int consumers, int cluster_size)
      : packings_{{1, args.group_size()},
                  {CeilDiv(args.group_size(), CeilDiv(args.group_size(), kStripRows)),
                   args.group_size()}},
        group_size_(args.group_size()),
        num_kv_heads_(args.num_kv_heads),
        consumers_(consumers),
        cluster_size_(cluster_size) {}

  INFINI_OPS_HOST_DEVICE const Packing& packing(bool is_packed) const {
    return packings_[is_packed ? 1 : 0];
  }
  INFINI_OPS_HOST_DEVICE int group_size() const { return group_size_; }
  INFINI_OPS_HOST_DEVICE int consumers() const { return static_cast<int>(consumers_.value()); }
  INFINI_OPS_HOST_DEVICE int cluster_size() const { return cluster_size_; }

  INFINI_OPS_HOST_DEVICE Cut CutOf(int num_queries) const {
    // Past this many blocks, one more that idles costs less than fetching every key twice.
    constexpr unsigned kMostPairedBlocks = 7;
    const unsigned plain = CeilDiv<unsigned>(num_queries, kStripRows) * group_size_;
    const unsigned packed = packing(true).StripsFor(num_queries);
    const unsigned strips = attention::Min(plain, packed);
    const unsigned blocks = CeilQuotient(strips, consumers_);
    Cut cut;
    cut.is_packed = packed <= plain && group_size_ > 1;
    cut.pairs_heads = cluster_size_ == 2 && num_kv_heads_ % 2 == 0 && blocks % 2 == 1 &&
                      blocks <= kMostPairedBlocks;
    cut.strips = static_cast<int>(strips);
    cut.streams = cut.pairs_heads ? num_kv_heads_ / 2 : num_kv_heads_;
    cut.tiles = static_cast<int>(cluster_size_ == 1 || cut.pairs_heads ? blocks : (blocks + 1) / 2);
    return cut;
  }

  // The query of row `row` of the block, or one further on if the row is idle.
  __device__ __forceinline__ int QueryAt(const HopperTile& tile, unsigned row) const {
    const Packing& layout = packing(tile.is_packed);
    return layout.FirstQuery(tile.first_strip + static_cast<int>(row / kStripRows)) +
           static_cast<int>(layout.heads.Quotient(row % kStripRows));
  }

  // What row `row` of the block computes.
  __device__ __forceinline__ QueryHead RowAt(const HopperTile& tile, unsigned row) const {
    const Packing& layout = packing(tile.is_packed);
    const int strip = tile.first_strip + static_cast<int>(row / kStripRows);
    const auto query = static_cast<int>(layout.heads.Quotient(row % kStripRows));
    const int head =
        layout.FirstHead(strip) + static_cast<int>(row % kStripRows) - query * layout.num_heads();
    const int first_head = tile.kv_head * group_size_;
    if (query >= layout.num_queries() || head >= group_size_) {
      return {tile.sequence.num_queries, first_head};
    }
    return {layout.FirstQuery(strip) + query, first_head + head};
  }

 private:
  Packing packings_[2];
  int group_size_;
  int num_kv_heads_;
  Divisor consumers_;
  int cluster_size_;
};

}  // namespace infini::ops::gpu::prefill
