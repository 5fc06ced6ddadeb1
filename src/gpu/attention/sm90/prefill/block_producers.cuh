#pragma once

// The three warps of the Hopper prefill kernel that bring it blocks of keys and values.
//
// With a 16-bit cache, one fetches keys, one values, and one cleans the values at the edges of a
// sequence. With an fp8 cache, one fetches both, and two widen them.

#include <cstdint>

#include "gpu/attention/sm90/prefill/pipeline.cuh"
#include "gpu/base/sm80/float8.cuh"

namespace infini::ops::gpu::prefill {

// Where 32 consecutive boxes of keys or values start in their tensor map, one to a lane.
struct Boxes {
  int entry = -1;  // Outside the tensor, so it reads as zeros.
  int token = 0;
  int first_lane = 0;  // Has the first box not yet fetched.
};

// With `marks`, the lane that next signals a full stage marks the tile if a page is bad.
__device__ __forceinline__ Boxes LocateBoxes(const HopperParams& params, HopperTile& tile,
                                             int first_key, bool marks) {
  const auto box_keys = static_cast<int>(params.box_keys.value());
  const int key = first_key + threadIdx.x % 32 * box_keys;
  const int end = min(tile.readable.end, tile.keys.end);
  Boxes boxes;
  bool is_bad = false;
  if (max(key, tile.readable.begin) < min(key + box_keys, end)) {
    const attention::KeyPlace place = params.args.Locate(tile.sequence, key);
    if (place.bad) {
      params.guard.Report(place.bad);
      is_bad = true;
    } else {
      boxes.entry = static_cast<int>(place.entry);
      boxes.token = static_cast<int>(place.token);
    }
  }
  if (__any_sync(kAllLanes, is_bad) && marks && ElectOne()) tile.has_bad_page = true;
  return boxes;
}

// Calls `copy(address, column, token, entry)` for the boxes `first`, `first + step` and so on of a
// block. Taking several at a time hides the shuffles: one by one, 16-token pages take longer than
// a step.
template <typename T, int kRows, int kColumns, typename Copy>
__device__ __forceinline__ void CopyBoxes(SwizzledTile<T, kRows, kColumns>& block, Boxes boxes,
                                          int box_keys, int first, int step, Copy copy) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (; first * box_keys < kRows; first += kBatch * step) {
    int entries[kBatch], tokens[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      entries[i] = __shfl_sync(kAllLanes, boxes.entry, boxes.first_lane + first + i * step);
      tokens[i] = __shfl_sync(kAllLanes, boxes.token, boxes.first_lane + first + i * step);
    }
    if (!ElectOne()) continue;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = (first + i * step) * box_keys;
      if (row >= kRows) break;
#pragma unroll
      for (int box = 0; box < kColumns / kSwizzleColumns<T>; ++box) {
        copy(SharedAddress(block.rows[box][row]), box * kSwizzleColumns<T>, tokens[i], entries[i]);
      }
    }
  }
}

// With `multicast` each block of the cluster fetches every second box, for both. Keys that are read
// once must not push those of a prompt out of the L2.
template <typename Block>
__device__ __forceinline__ void FetchBlock(Block& block, const CUtensorMap& map, Mbarrier& full,
                                           const HopperTile& tile, Boxes boxes, int box_keys,
                                           bool multicast) {
  const int head = tile.kv_head;
  const auto policy = tile.is_read_once ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal;
  if (ElectOne()) full.ArriveExpectTx(sizeof(block));
  if (multicast) {
    CopyBoxes(block, boxes, box_keys, ClusterRank(), 2, [&](uint32_t to, int x, int y, int entry) {
      TmaLoadMulticast(to, map, full, 0b11, x, y, head, entry);
    });
  } else {
    CopyBoxes(block, boxes, box_keys, 0, 1, [&](uint32_t to, int x, int y, int entry) {
      TmaLoad(to, map, full, x, y, head, entry, policy);
    });
  }
}

// Whether the block at `key` has values that may hold NaN, which a weight of 0 does not hide.
template <typename Config>
__device__ __forceinline__ bool IsEdge(const HopperTile& tile, int key) {
  return key < tile.readable.begin || key + Config::kBlockKeys > tile.readable.end;
}

// Zeroes those values, among the rows `[first_row, end_row)`.
template <typename Values>
__device__ __forceinline__ void CleanEdge(Values& block, const HopperTile& tile, int key,
                                          int first_row, int end_row) {
  const int lane = threadIdx.x % 32;
  const attention::KeyRange readable = tile.readable;
#pragma unroll 1
  for (int row = first_row + lane / 8; row < end_row; row += 4) {
    if (readable.Contains(key + row)) continue;
#pragma unroll
    for (auto& box : block.rows) box[row][lane % 8] = {};
  }
}

template <bool kKeys, bool kValues, typename Config>
__device__ __forceinline__ void FetchBlocks(const HopperParams& params,
                                            HopperShared<Config>& shared) {
  const auto box_keys = static_cast<int>(params.box_keys.value());
  const int block_boxes = Config::kBlockKeys / box_keys;
  RingCursor cursor, edge_cursor;
  Boxes boxes;
  shared.ForEachBlock([&](HopperTile& tile, int key) {
    // Reading the page table takes about as long as a step, so the lanes look several ahead.
    if (key == tile.keys.begin || boxes.first_lane + block_boxes > 32) {
      boxes = LocateBoxes(params, tile, key, kKeys);
    }
    const auto fetch = [&](auto& block, const CUtensorMap& map, auto& ring) {
      ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
      FetchBlock(block, map, ring.full[cursor.stage], tile, boxes, box_keys, tile.shares_keys);
    };
    if constexpr (kKeys) {
      if (key == tile.draw_key && ElectOne()) shared.ticket_wanted.Arrive();
      if constexpr (Config::kWidensKeys) {
        fetch(shared.narrow[Config::kNarrowStages + cursor.stage], params.k_map,
              shared.narrow_k_ring);
      } else {
        fetch(shared.k[cursor.stage], params.k_map, shared.k_ring);
      }
    }
    if constexpr (kValues && Config::kWidensValues) {
      fetch(shared.narrow[cursor.stage], params.v_map, shared.narrow_v_ring);
    } else if constexpr (kValues) {
      const bool is_edge = IsEdge<Config>(tile, key);
      shared.v_ring.empty[cursor.stage].Wait(cursor.parity ^ 1);
      FetchBlock(shared.v[cursor.stage], params.v_map,
                 is_edge ? shared.edge_landed[edge_cursor.stage] : shared.v_ring.full[cursor.stage],
                 tile, boxes, box_keys, tile.shares_keys && !is_edge);
      if (is_edge) edge_cursor.Advance(Config::kStages);
    }
    boxes.first_lane += block_boxes;
    cursor.Advance(HopperShared<Config>::kFetchedStages);
  });
}

template <typename Config>
__device__ __forceinline__ void CleanEdges(HopperShared<Config>& shared) {
  RingCursor cursor, edge_cursor;
  shared.ForEachBlock([&](const HopperTile& tile, int key) {
    if (IsEdge<Config>(tile, key)) {
      shared.edge_landed[edge_cursor.stage].Wait(edge_cursor.parity);
      edge_cursor.Advance(Config::kStages);
      CleanEdge(shared.v[cursor.stage], tile, key, 0, Config::kBlockKeys);
      FenceProxyAsync();
      __syncwarp();
      if (ElectOne()) shared.v_ring.full[cursor.stage].Arrive();
    }
    cursor.Advance(Config::kStages);
  });
}

// Widens `kRows` rows from `first_row` on. Eight lanes take the same 16 elements of eight rows,
// which the swizzle puts in different banks. Each load is issued four turns before its use.
template <int kRows, typename Narrow, typename Wide>
__device__ __forceinline__ void WidenRows(const Narrow& narrow, Wide& wide, int first_row,
                                          DataType format) {
  constexpr int kInFlight = 4, kRoundRows = 8 * kInFlight / Wide::kBoxes;
  static_assert(kRows % kRoundRows == 0);
  const int swizzle = threadIdx.x % 8, chunk = threadIdx.x % 32 / 8;
  const auto load = [&](int row, int i) {
    const int box = i % Wide::kBoxes;
    return narrow.rows[box / 2][row + i / Wide::kBoxes * 8][(box % 2 * 4 + chunk) ^ swizzle];
  };
  const auto widen = [&](uint32_t low, uint32_t high) -> uint4 {
    return {WidenFloat8Pair<Half>(low, format), WidenFloat8Pair<Half>(low >> 16, format),
            WidenFloat8Pair<Half>(high, format), WidenFloat8Pair<Half>(high >> 16, format)};
  };
  uint4 loaded[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) loaded[i] = load(first_row + swizzle, i);
#pragma unroll
  for (int done = 0; done < kRows; done += kRoundRows) {
    const int row = first_row + swizzle + done;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      auto& to = wide.rows[i % Wide::kBoxes][row + i / Wide::kBoxes * 8];
      to[2 * chunk ^ swizzle] = widen(loaded[i].x, loaded[i].y);
      to[(2 * chunk + 1) ^ swizzle] = widen(loaded[i].z, loaded[i].w);
      if (done + kRoundRows < kRows) loaded[i] = load(row + kRoundRows, i);
    }
  }
}

// `index` is 0 or 1. The two warps take the keys and the values, or else half of the values each.
template <typename Config>
__device__ __forceinline__ void WidenBlocks(const HopperParams& params,
                                            HopperShared<Config>& shared, int index) {
  constexpr int kRows = Config::kBlockKeys / HopperShared<Config>::kValueWideners;
  const bool has_keys = Config::kWidensKeys && index == 0;
  const int first_row = Config::kWidensKeys ? 0 : index * kRows;
  auto& narrow_ring = has_keys ? shared.narrow_k_ring : shared.narrow_v_ring;
  auto& wide_ring = has_keys ? shared.k_ring : shared.v_ring;
  const auto* const narrow = shared.narrow + (has_keys ? Config::kNarrowStages : 0);
  auto* wide = shared.v;
  if constexpr (Config::kWidensKeys) wide = has_keys ? shared.k : shared.v;
  RingCursor from, to;
  shared.ForEachBlock([&](const HopperTile& tile, int key) {
    narrow_ring.full[from.stage].Wait(from.parity);
    wide_ring.empty[to.stage].Wait(to.parity ^ 1);
    if (Config::kWidensKeys && params.args.kv_dtype == DataType::kFloat8E5M2) {
      WidenRows<kRows>(narrow[from.stage], wide[to.stage], first_row, DataType::kFloat8E5M2);
    } else {
      WidenRows<kRows>(narrow[from.stage], wide[to.stage], first_row, DataType::kFloat8E4M3);
    }
    __syncwarp();
    if (!has_keys && IsEdge<Config>(tile, key)) {
      CleanEdge(wide[to.stage], tile, key, first_row, first_row + kRows);
    }
    FenceProxyAsync();
    wide_ring.full[to.stage].Arrive();
    narrow_ring.empty[from.stage].Arrive();
    if (params.tiling.cluster_size() > 1 && threadIdx.x % 32 == 0) {
      narrow_ring.empty[from.stage].ArriveInBlock(ClusterRank() ^ 1);
    }
    from.Advance(Config::kNarrowStages);
    to.Advance(Config::kStages);
  });
}

// `index` is 0, 1 or 2.
template <typename Config>
__device__ __forceinline__ void ProduceBlocks(const HopperParams& params,
                                              HopperShared<Config>& shared, int index) {
  if constexpr (Config::kWidensValues) {
    if (index == 0) FetchBlocks<true, true>(params, shared);
    if (index > 0) WidenBlocks(params, shared, index - 1);
  } else {
    if (index == 0) FetchBlocks<true, false>(params, shared);
    if (index == 1) FetchBlocks<false, true>(params, shared);
    if (index == 2) CleanEdges(shared);
  }
}

}  // namespace infini::ops::gpu::prefill
