#pragma once

// From a ticket to its tile, or to the pieces of tiles in its share. One warp of a block does this.
// On an H100 each of its instructions takes nearly 3 ns, and a short tile only 3 µs. So the lanes
// keep a window of 32 sequences between tiles, and the lane that has the tile's does the rest.

#include <cstdint>

#include "core/strided.h"
#include "gpu/attention/sm90/prefill/params.cuh"
#include "gpu/attention/sm90/prefill/plan.cuh"
#include "gpu/base/scan.cuh"
#include "gpu/base/sm90/ptx.cuh"
#include "primitives/attention/score.h"

namespace infini::ops::gpu::prefill {

template <typename Config>
class TileFinder {
 public:
  using BatchPlan = Plan<4 * (1 + Config::kConsumers), Config::kBlockKeys>;

  // A cluster's first ticket is its index, and only that one can stand for a share.
  __device__ __forceinline__ TileFinder(const HopperParams& params, const BatchPlan& plan)
      : params_(params), args_(params.args), plan_(plan), ticket_(ClusterIndex()) {
    if (HasShare()) position_ = ticket_ * plan.share_length();
  }

  // After a tile that `ends_ticket`.
  __device__ __forceinline__ void Take(int ticket) {
    if (HasShare()) window_ = {};
    ticket_ = ticket;
  }

  // The whole warp calls, and then sees `tile`. False past the last ticket. `works` are those that
  // the plan left, while they last, or null.
  __device__ __forceinline__ bool Next(HopperTile& tile, const Work* works) {
    const auto lane = static_cast<int>(threadIdx.x);
    const bool is_dense = !args_.query_offsets && plan_.shares() == 0, has_share = HasShare();
    const unsigned target = has_share ? position_ : ticket_ - plan_.shares();
    const int owner = is_dense ? (ticket_ < params_.max_tiles ? 0 : -1) : Seek(target, works);
    if (owner < 0) return false;

    Queries queries = {};
    Piece piece = {};
    if (lane == owner) {
      const Cut cut =
          params_.tiling.CutOf(is_dense ? args_.max_queries : window_.sequence.num_queries);
      const unsigned offset = is_dense ? target : target - (window_.end - window_.extent);
      Place place;
      if (has_share) {
        const unsigned length = window_.extent / (cut.streams * cut.tiles), index = offset / length;
        piece = {static_cast<int>(offset - index * length), static_cast<int>(length)};
        place = {static_cast<int>(index / cut.tiles), static_cast<int>(index % cut.tiles)};
      } else {
        const int streams = is_dense ? static_cast<int>(args_.batch) * cut.streams : cut.streams;
        place = params_.order.PlaceOf(static_cast<int>(offset), streams, cut.tiles);
      }
      int index = window_.first_index + lane;
      if (is_dense) {
        index = static_cast<int>(static_cast<unsigned>(place.stream) / cut.streams);
        place.stream -= index * cut.streams;
        window_.sequence = SequenceSummary::Of(ResolveAndReport(args_, params_.guard, index));
      }
      tile.sequence = window_.sequence.Expand(index);
      queries = DescribeRows(cut, place, tile);
    }
    MaskSpan span = {};
    const bool has_span = Config::kTakesMasks && params_.mask_spans.size() > 0;
    if (has_span) {
      __syncwarp();
      span =
          params_.mask_spans.Of(tile.sequence.index, __shfl_sync(kAllLanes, queries.first, owner),
                                __shfl_sync(kAllLanes, queries.end, owner));
    }
    if (lane == owner) DescribeKeys(queries, has_span, span, piece, tile);
    position_ = __shfl_sync(kAllLanes, position_, owner);
    __syncwarp();
    return true;
  }

 private:
  // 32 consecutive sequences, one to a lane.
  struct Window {
    int first_index = -32;
    SequenceSummary sequence = {};
    unsigned extent = 0;
    unsigned end = 0;
  };

  struct Queries {
    int first;
    int end;
  };

  // Where a share enters a tile of this length. Zeros for a tile that is drawn whole.
  struct Piece {
    int start;
    int tile_length;
  };

  __device__ __forceinline__ bool HasShare() const { return ticket_ < plan_.shares(); }

  // Moves the window on to `target`. Gives the lane that has it, or -1.
  __device__ __forceinline__ int Seek(unsigned target, const Work* works) {
    while (true) {
      const unsigned offset = target - (window_.end - window_.extent);
      const unsigned owners = __ballot_sync(kAllLanes, offset < window_.extent);
      if (owners != 0) return __ffs(static_cast<int>(owners)) - 1;

      SequenceStart next = {window_.first_index + 32, __shfl_sync(kAllLanes, window_.end, 31)};
      if (params_.max_shares > 1) {
        const SequenceStart run = plan_.RunOf(params_, target, HasShare());
        if (run.index > next.index) next = run;
      }
      if (next.index >= args_.batch) return -1;
      const int index = next.index + static_cast<int>(threadIdx.x);
      Work work = {};
      if (index < args_.batch) {
        work = works != nullptr ? works[index] : WorkOf<Config::kBlockKeys>(params_, index);
      }
      const unsigned extent = plan_.ExtentOf(work, HasShare());
      window_ = {next.index, work.sequence, extent, next.position + WarpInclusiveSum(extent)};
    }
  }

  // Gives the queries of the whole cluster.
  __device__ __forceinline__ Queries DescribeRows(const Cut& cut, Place place,
                                                  HopperTile& tile) const {
    const bool shares_keys = params_.tiling.cluster_size() > 1 && !cut.pairs_heads;
    const int tile_strips = shares_keys ? 2 * Config::kConsumers : Config::kConsumers;
    const int first_strip = place.tile * tile_strips;
    const auto rank = static_cast<int>(ClusterRank());
    const int own_strip = first_strip + (shares_keys ? rank * Config::kConsumers : 0);
    const int kv_head = cut.pairs_heads ? 2 * place.stream + rank : place.stream;
    tile.kv_head = kv_head;
    tile.first_strip = own_strip;
    tile.strips = max(min(cut.strips - own_strip, Config::kConsumers), 0);
    tile.has_bad_page = false;
    tile.is_packed = cut.is_packed;
    tile.shares_keys = shares_keys;
    tile.is_read_once = cut.tiles == 1;
    if constexpr (Config::kWidensValues) SetScale(attention::ScaleOf(args_, kv_head), tile);
    const Packing& packing = params_.tiling.packing(cut.is_packed);
    return {packing.FirstQuery(first_strip),
            min(packing.FirstQuery(first_strip + tile_strips - 1) + packing.num_queries(),
                window_.sequence.num_queries)};
  }

  // Keys are widened to fp16, so bf16 queries must become fp16 too. A power of two near 100 times
  // the scale brings all that matter into its range: what underflows moves no score by 1e-4, and
  // what overflows, beside a key of 1, would be a score of 500. Such a row is computed again.
  __device__ __forceinline__ void SetScale(float scale, HopperTile& tile) const {
    float factor = 1;
    if (Config::kWidensKeys && args_.q_dtype == DataType::kBFloat16 &&
        Temperature::CanBe(fabsf(scale))) {
      constexpr int kExponentBits = 0x7f800000;
      factor = __int_as_float(__float_as_int(128 * scale) & kExponentBits);
    }
    tile.query_factor = factor;
    tile.scoring = Scoring::Of(args_, scale / factor);
  }

  __device__ __forceinline__ void DescribeKeys(Queries queries, bool has_span, MaskSpan span,
                                               Piece piece, HopperTile& tile) {
    const attention::Sequence sequence = window_.sequence.Expand(0);
    attention::KeyRange keys = args_.VisibleKeys(sequence, queries.first, queries.end - 1);
    attention::KeyRange readable = args_.VisibleKeys(sequence);
    if (has_span) {
      keys = Intersect(keys, span.seen);
      readable = Intersect(readable, span.seen);
    }
    keys.begin = static_cast<int>(params_.box_keys.Quotient(keys.begin) * params_.box_keys.value());
    tile.readable = readable;
    tile.unmasked = span.unmasked;
    tile.parts = 1;
    bool ends_ticket = true;
    if (piece.tile_length > 0) {
      keys = KeepPiece(keys, piece, tile);
      ends_ticket = position_ == plan_.EndOfShare(ticket_);
    }
    tile.keys = keys;
    tile.ends_ticket = ends_ticket;
    // The later a ticket is drawn, the more evenly the clusters end. But finding its tile and
    // fetching the first keys takes as long as a few steps.
    constexpr int kLeadSteps = 2;
    const int steps_before = StepsOf(keys) - kLeadSteps;
    tile.draw_key =
        ends_ticket && steps_before > 0 ? keys.begin + steps_before * Config::kBlockKeys : -1;
  }

  __device__ static int StepsOf(attention::KeyRange keys) {
    return static_cast<int>(CeilDiv<unsigned>(keys.end - keys.begin, Config::kBlockKeys));
  }

  __device__ static attention::KeyRange Intersect(attention::KeyRange a, attention::KeyRange b) {
    const attention::KeyRange both = {max(a.begin, b.begin), min(a.end, b.end)};
    return both.begin < both.end ? both : attention::KeyRange{};
  }

  // Gives those of a tile's keys that lie in the share, and moves on past them.
  __device__ __forceinline__ attention::KeyRange KeepPiece(attention::KeyRange keys, Piece piece,
                                                           HopperTile& tile) {
    const int length = piece.tile_length, tile_position = position_ - piece.start;
    position_ = min(tile_position + length, plan_.EndOfShare(ticket_));
    const unsigned share_length = plan_.share_length();
    const auto first_share = static_cast<int>(tile_position / share_length);
    tile.first_share = first_share;
    tile.parts = static_cast<int>((tile_position + length - 1) / share_length) - first_share + 1;

    // The length is only an estimate, so the pieces divide the blocks of keys in proportion.
    const int steps = StepsOf(keys);
    const float steps_per_unit = __fdividef(static_cast<float>(steps), static_cast<float>(length));
    const auto key_at = [&](int offset) {
      const int step = __float2int_rn(static_cast<float>(offset) * steps_per_unit);
      return offset == length ? keys.end : min(keys.begin + step * Config::kBlockKeys, keys.end);
    };
    const attention::KeyRange kept = {key_at(piece.start), key_at(position_ - tile_position)};
    if (kept.begin < kept.end) return kept;
    // Even an empty piece runs one block, which must be hidden.
    const int past = keys.begin + steps * Config::kBlockKeys;
    return {past, past};
  }

  const HopperParams& params_;
  const Attention::Args& args_;
  const BatchPlan& plan_;
  int ticket_;
  int position_ = 0;  // In the shares.
  Window window_;
};

}  // namespace infini::ops::gpu::prefill
