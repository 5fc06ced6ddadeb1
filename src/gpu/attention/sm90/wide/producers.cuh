#pragma once

// The warps that feed the Hopper kernel for wide heads. One finds the pieces. Another fetches their
// keys and values with TMA; or, for pages that TMA cannot tile, three copy them row by row.

#include <cstdint>

#include "gpu/attention/sm90/wide/pipeline.cuh"

namespace infini::ops::gpu::wide {

__device__ __forceinline__ void ProducePieces(const Params& params, Shared& shared) {
  const Plan& plan = params.plan;
  RingCursor position;
  const auto announce = [&](const Piece& piece) {
    shared.piece_ring.empty[position.stage].Wait(position.parity ^ 1);
    if (Lane() == 0) {
      shared.pieces[position.stage] = piece;
      shared.piece_ring.full[position.stage].Arrive();
    }
    __syncwarp();
    position.Advance(kPieceStages);
  };
  const int cluster_query =
      RowTile(plan).At(plan, -kTileRows * static_cast<int>(ClusterRank())).query;
  WaitForPreviousKernel();
  DealPieces(params.args, plan, params.splits, params.guard, [&](const Piece& piece) {
    if (cluster_query < piece.band.num_queries) announce(piece);
  });
  announce({});
}

// Where a run of keys starts in the caches.
struct Place {
  int entry = -1;  // Outside the tensor, where TMA reads zeros.
  int token = 0;
};

// Each lane finds `count` keys from its `key` on, if the piece needs any of them. The lane that
// next signals a full stage marks the piece if a page is bad.
__device__ __forceinline__ Place Locate(const Params& params, Piece& piece, int key, int count) {
  attention::KeyPlace place{-1, 0, {}};
  if (max(key, piece.visible.begin) < min(key + count, piece.end_key())) {
    place = params.args.Locate(piece.band, key);
    params.guard.Report(place.bad);
  }
  const bool is_bad = static_cast<bool>(place.bad);
  if (__any_sync(kAllLanes, is_bad) && ElectOne()) piece.has_bad_page = true;
  return is_bad ? Place{} : Place{static_cast<int>(place.entry), static_cast<int>(place.token)};
}

// Keys that are read once should not displace the parts and the indices from the L2. That gains
// up to 10% on an H100.
__device__ __forceinline__ CachePolicy PolicyFor(const Piece& piece) {
  return Uniform(piece.is_only_band) != 0 ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal;
}

class BoxLoader {
 public:
  __device__ BoxLoader(const Params& params, Shared& shared)
      : params_(params), shared_(shared), kv_head_(RowTile(params.plan).kv_head) {}

  __device__ __forceinline__ void Load(Piece& piece) {
    const int box_keys = params_.plan.box_keys;
    const int lanes_per_block = kBlockKeys >> (__ffs(box_keys) - 1);
    const int num_blocks = Uniform(piece.num_blocks);
    const CachePolicy policy = PolicyFor(piece);
    int first_lane = 32;
#pragma unroll 1
    for (int block = 0; block < num_blocks; ++block, first_lane += lanes_per_block) {
      // Reading the page table takes about as long as a step, so the lanes look several ahead.
      if (first_lane == 32) {
        const int key = piece.first_key + block * kBlockKeys + Lane() * box_keys;
        places_ = Locate(params_, piece, key, box_keys);
        first_lane = 0;
      }
      Fetch(params_.k_map, params_.k_format, first_lane, policy);
      if (!params_.shares_stages) Fetch(params_.v_map, params_.v_format, first_lane, policy);
    }
  }

 private:
  __device__ __forceinline__ void Fetch(const CUtensorMap& map, RowFormat format, int first_lane,
                                        CachePolicy policy) {
    const int box_keys = params_.plan.box_keys, cluster_size = params_.plan.cluster_size;
    const int box_dims = params_.HasFloat8() ? 2 * kBoxDims : kBoxDims;
    const int boxes = format.boxes();
    Rows& rows = shared_.stages[cursor_.stage];
    Mbarrier& full = shared_.ring.full[cursor_.stage];
    shared_.ring.empty[cursor_.stage].Wait(cursor_.parity ^ 1);
    if (ElectOne()) full.ArriveExpectTx(boxes * Rows::kBoxBytes);
#pragma unroll 1
    for (int i = ClusterRank(); i * box_keys < kBlockKeys; i += cluster_size) {
      const int entry = __shfl_sync(kAllLanes, places_.entry, first_lane + i);
      const int token = __shfl_sync(kAllLanes, places_.token, first_lane + i);
      const uint32_t first = SharedAddress(rows.rows[0][i * box_keys]);
      if (!ElectOne()) continue;
      if (cluster_size > 1) {
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
          TmaLoadMulticast(first + box * Rows::kBoxBytes, map, full, 0b11, box * kBoxDims, token,
                           kv_head_, entry, policy);
        }
      } else {
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
          TmaLoad(first + format.PlaceOf(box) * Rows::kBoxBytes, map, full, box * box_dims, token,
                  kv_head_, entry, policy);
        }
      }
    }
    cursor_.Advance(kStages);
  }

  const Params& params_;
  Shared& shared_;
  const int kv_head_;
  RingCursor cursor_;
  Place places_;  // Of 32 consecutive boxes, one to a lane.
};

// Eight lanes start copying a row, or zeros if it is null.
__device__ __forceinline__ void CopyRow(Rows& rows, int row, const void* source, RowFormat format) {
  const int chunk = Lane() % 8;
#pragma unroll
  for (int box = 0; box < Rows::kBoxes; ++box) {
    if (box >= format.boxes()) break;
    const int byte = box * kSwizzleBytes + chunk * static_cast<int>(sizeof(uint4));
    CpAsync16(SharedAddress(&rows.rows[format.PlaceOf(box)][row][chunk ^ row % 8]),
              static_cast<const char*>(source) + byte, source != nullptr && byte < format.bytes);
  }
}

// One of the warps that copy row by row. They take turns, four rows at a time.
class RowLoader {
 public:
  __device__ RowLoader(const Params& params, Shared& shared, int warp)
      : params_(params), shared_(shared), kv_head_(RowTile(params.plan).kv_head), warp_(warp) {}

  __device__ __forceinline__ void Load(Piece& piece) {
    const int num_blocks = Uniform(piece.num_blocks);
#pragma unroll 1
    for (int block = 0; block < num_blocks; ++block) {
      const int row = RowOf(Lane() / 4, Lane() % 4);
      const int key = piece.first_key + block * kBlockKeys + row;
      const Place place = Locate(params_, piece, key, row < kBlockKeys ? 1 : 0);
      Fetch(params_.args.k, params_.k_format, place);
      if (!params_.shares_stages) Fetch(params_.args.v, params_.v_format, place);
    }
  }

 private:
  __device__ int RowOf(int turn, int row) const { return (turn * kLoaderWarps + warp_) * 4 + row; }

  __device__ __forceinline__ void Fetch(const attention::Operand& cache, RowFormat format,
                                        Place place) {
    const int64_t own = cache.Offset(place.entry, place.token, kv_head_) * format.element_bytes;
    const unsigned wanted = __ballot_sync(kAllLanes, place.entry >= 0);
    shared_.ring.empty[cursor_.stage].Wait(cursor_.parity ^ 1);
#pragma unroll 1
    for (int turn = 0; RowOf(turn, 0) < kBlockKeys; ++turn) {
      const int lane = 4 * turn + Lane() / 8;
      const char* const source =
          static_cast<const char*>(cache.data) + __shfl_sync(kAllLanes, own, lane);
      CopyRow(shared_.stages[cursor_.stage], RowOf(turn, Lane() / 8),
              (wanted >> lane & 1) != 0 ? source : nullptr, format);
    }
    shared_.ring.full[cursor_.stage].ArriveAfterCpAsync();
    shared_.ring.full[cursor_.stage].Arrive();  // For the mark of a bad page.
    cursor_.Advance(kStages);
  }

  const Params& params_;
  Shared& shared_;
  const int kv_head_;
  const int warp_;
  RingCursor cursor_;
};

}  // namespace infini::ops::gpu::wide
