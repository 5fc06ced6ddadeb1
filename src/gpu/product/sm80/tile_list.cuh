#pragma once

// The tiles of ragged groups, in order and without the empty ones that `Groups::Tile` counts. A
// warp holds the list: each lane has a run of groups, and knows where their tiles start. All lanes
// call every member, with the same arguments.

#include <cstdint>

#include "gpu/base/scan.cuh"
#include "gpu/base/sm80/accumulator.cuh"
#include "primitives/product/product.h"

namespace infini::ops::gpu {

// Whether even the worst ends give a `TileList` a count that is well within an `int`, with
// `per_tile` items of work in each tile.
inline bool FitsTileList(const Product::Args& args, std::int64_t tile_rows, std::int64_t per_tile) {
  constexpr std::int64_t kLimit = 1 << 30;
  return args.m < kLimit && args.groups.count < kLimit &&
         (args.groups.count + 1) * CeilDiv(args.m, tile_rows) < kLimit / per_tile;
}

// As `Groups::End` for at least one group, but with no branch around the load. The upper half of an
// int64 is left to `GroupGuard`. Padding that may be skipped ends where it starts.
template <bool kSkipsL1 = false>
__device__ __forceinline__ int EndOfGroup(const Product::Args& args, int group) {
  const Groups& groups = args.groups;
  const int count = static_cast<int>(groups.count), m = static_cast<int>(args.m);
  const std::int64_t step = groups.end_stride * (groups.end_dtype == DataType::kInt64 ? 2 : 1);
  const int* const address =
      static_cast<const int*>(groups.ends) + max(min(group, count - 1), 0) * step;
  const int stored = kSkipsL1 ? __ldcg(address) : *address;
  const int least = group >= count && !groups.may_skip_padding ? m : 0;
  return min(max(stored, least), group < 0 ? 0 : m);
}

// A list that `kIsEarly` is made before `WaitForPreviousKernel`, and serves only to prefetch. It
// reads past L1, so that no stale ends stay there.
template <bool kIsEarly = false>
class TileList {
 public:
  __device__ __forceinline__ TileList(const Product::Args& args, int tile_rows)
      : args_(args), tile_rows_(tile_rows) {
    int end = End(Lane() * run_ - 1), tiles = 0;
#pragma unroll 1
    for (int first = 0; first < run_; first += kLoads) {
      int ends[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) ends[i] = End(Lane() * run_ + min(first + i, run_ - 1));
#pragma unroll
      for (const int next : ends) {
        tiles += TilesOf(next - end);
        end = next;
      }
    }
    const int through = WarpInclusiveSum(tiles);
    first_tile_ = through - tiles;
    size_ = __shfl_sync(kAllLanes, through, 31);
  }

  __device__ __forceinline__ int size() const { return size_; }

  // For an `index` below `size()`. If the ends have changed since, the tile may have no rows.
  __device__ __forceinline__ RowTile operator[](int index) const {
    const int owner = __popc(__ballot_sync(kAllLanes, first_tile_ <= index)) - 1;
    index -= __shfl_sync(kAllLanes, first_tile_, owner);
#pragma unroll 1
    for (int first = owner * run_; first < (owner + 1) * run_; first += 32) {
      const int start = End(first + Lane() - 1), end = End(first + Lane());
      const int tiles = TilesOf(end - start), through = WarpInclusiveSum(tiles);
      const int lane = __popc(__ballot_sync(kAllLanes, through <= index));
      if (lane < 32) {
        const int row = start + (index - (through - tiles)) * tile_rows_;
        return {first + lane, __shfl_sync(kAllLanes, row, lane),
                __shfl_sync(kAllLanes, min(end - row, tile_rows_), lane), first + lane == groups_};
      }
      index -= __shfl_sync(kAllLanes, through, 31);
    }
    return {};
  }

 private:
  static constexpr int kLoads = 8;  // In flight in each lane.

  __device__ __forceinline__ int End(int group) const {
    return groups_ == 0 ? (group < 0 ? 0 : static_cast<int>(args_.m))
                        : EndOfGroup<kIsEarly>(args_, group);
  }

  __device__ __forceinline__ int TilesOf(int rows) const {
    return CeilDiv<unsigned>(max(rows, 0), tile_rows_);
  }

  const Product::Args& args_;
  const int tile_rows_;
  const int groups_ = static_cast<int>(args_.groups.count);
  const int run_ = (groups_ + (args_.groups.may_skip_padding ? 31 : 32)) / 32;
  int first_tile_;
  int size_;
};

}  // namespace infini::ops::gpu
