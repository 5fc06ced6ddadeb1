#pragma once

// Finds the ragged group that has an item of work, such as a tile. A warp goes through 32 groups at
// a time, of which each lane counts one's items. So an empty group costs nothing, and no item is
// empty, as some of `Groups::Tile`'s are.

#include <cstdint>

#include "gpu/base/scan.cuh"
#include "gpu/base/sm80/accumulator.cuh"
#include "primitives/product/product.h"

namespace infini::ops::gpu {

// Whether even the worst ends give a count that is well within an `int`, with `per_tile` items for
// each tile of rows.
inline bool FitsGroupWalk(const Product::Args& args, std::int64_t tile_rows,
                          std::int64_t per_tile) {
  constexpr std::int64_t kLimit = 1 << 30;
  return args.m < kLimit && args.groups.count < kLimit &&
         (args.groups.count + 1) * CeilDiv(args.m, tile_rows) < kLimit / per_tile;
}

// As `Groups::End`, but with no branch around the load. The upper half of an int64 is left to
// `GroupGuard`. Padding that may be skipped ends where it starts. It reads past L1, where a walk
// for a prefetch, before `WaitForPreviousKernel`, would leave stale ends.
__device__ __forceinline__ int EndOfGroup(const Product::Args& args, int group) {
  const Groups& groups = args.groups;
  const int count = static_cast<int>(groups.count), m = static_cast<int>(args.m);
  const std::int64_t step = groups.end_stride * (groups.end_dtype == DataType::kInt64 ? 2 : 1);
  const int* const address =
      static_cast<const int*>(groups.ends) + max(min(group, count - 1), 0) * step;
  const int stored = count == 0 ? 0 : __ldcg(address);
  const int least = group >= count && !groups.may_skip_padding ? m : 0;
  return min(max(stored, least), group < 0 ? 0 : m);
}

struct GroupItem {
  int group;            // The padding is group `count`.
  int first_row, rows;  // Of the group. There are none past the last item.
  int index;            // Within the group, or past the last item.
};

// All lanes call it, with the same arguments.
class GroupWalk {
 public:
  __device__ __forceinline__ explicit GroupWalk(const Product::Args& args) : args_(args) {}

  // A group has `items_of(rows)`. From call to call, `index` must not fall.
  template <typename ItemsOf>
  __device__ __forceinline__ GroupItem Find(int index, const ItemsOf& items_of) {
    const int groups = static_cast<int>(args_.groups.count);
#pragma unroll 1
    while (index >= passed_) {
      if (next_group_ >= groups + (args_.groups.may_skip_padding ? 0 : 1)) {
        return {0, 0, 0, index - passed_};
      }
      first_row_ = EndOfGroup(args_, next_group_ + Lane() - 1);
      rows_ = max(EndOfGroup(args_, next_group_ + Lane()) - first_row_, 0);
      const int items = items_of(rows_);
      first_item_ = passed_ + WarpExclusiveSum(items);
      passed_ = __shfl_sync(kAllLanes, first_item_ + items, 31);
      next_group_ += 32;
    }
    const int owner = __popc(__ballot_sync(kAllLanes, first_item_ <= index)) - 1;
    const auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
    return {next_group_ - 32 + owner, of_owner(first_row_), of_owner(rows_),
            index - of_owner(first_item_)};
  }

 private:
  const Product::Args& args_;
  int next_group_ = 0;
  int passed_ = 0;  // The items of the groups before that one.
  // Of this lane's group.
  int first_row_ = 0;
  int rows_ = 0;
  int first_item_ = 0;
};

}  // namespace infini::ops::gpu
