#pragma once

// How the ragged streaming product divides its work. Memory is idle while a block looks for its
// first tile, and one warp runs only about 200 instructions in a microsecond. So all threads list
// the tiles of tokens once, in shared memory, where a `GroupWalk` would search for each.

#include "gpu/base/scan.cuh"
#include "gpu/product/sm80/group_walk.cuh"
#include "gpu/product/sm90/streaming/ragged/problem.cuh"

namespace infini::ops::gpu::streaming::ragged {

struct Tile {
  int group;
  int first_token, tokens;
  int first_strip, strips;
  int width;
  int k_tiles;  // None for the padding.
  int step;     // The k-tiles of a stage.
};

class Schedule {
 public:
  static constexpr int kCapacity = 1024;  // Only bad ends make more tiles of tokens.

  // The whole block calls this.
  __device__ __forceinline__ void Make(const Problem& problem) {
    const auto most_tokens = static_cast<int>(problem.most_tokens.value());
    int listed = 0;
#pragma unroll 1
    for (int first = 0; first < problem.runs; first += kThreads) {
      const int index = first + static_cast<int>(threadIdx.x);
      Entry run{};
      if (index < problem.runs)
        run = problem.has_slots ? Slot(problem, index) : Group(problem, index);
      const auto tiles = static_cast<int>(problem.most_tokens.Quotient(run.rows + most_tokens - 1));
      int place = listed + BlockExclusiveSum(tiles, scan_);
#pragma unroll 1
      for (int row = 0; row < run.rows && place < kCapacity; row += most_tokens) {
        entries_[place++] = {run.group, run.first_row + row, min(run.rows - row, most_tokens)};
      }
      if (threadIdx.x == kThreads - 1) size_ = min(place, kCapacity);
      __syncthreads();
      listed = size_;
    }
  }

  // The strips of all tiles of tokens form one line. In each round the blocks take adjacent runs of
  // it, and in the last round shorter ones, so that they end together whatever the groups are. A
  // whole warp calls this.
  template <typename Visit>
  __device__ __forceinline__ void ForEachTile(const Problem& problem, Visit visit) const {
    const auto strips = static_cast<int>(problem.strips.value());
    const int all = Uniform(size_) * strips;
    const int blocks = static_cast<int>(gridDim.x), block = static_cast<int>(blockIdx.x);
#pragma unroll 1
    for (int round = 0; round < all; round += blocks * kTileStrips) {
      const int run = min(kTileStrips, problem.blocks.Quotient(all - round + blocks - 1));
      const int end = min(round + (block + 1) * run, all);
#pragma unroll 1
      for (int strip = round + block * run; strip < end;) {
        const auto index = static_cast<int>(problem.strips.Quotient(strip));
        const Entry entry = entries_[index];
        Tile tile{Uniform(entry.group), Uniform(entry.first_row), Uniform(entry.rows),
                  strip - index * strips};
        tile.strips = min(end - strip, strips - tile.first_strip);
        tile.width = WidthFor(tile.tokens);
        tile.k_tiles = tile.group < problem.args.groups.count ? problem.k_tiles : 0;
        tile.step = problem.stage_k_tiles[tile.width][tile.strips - 1];
        visit(tile);
        strip += tile.strips;
      }
    }
  }

 private:
  struct Entry {
    int group;
    int first_row;
    int rows;
  };

  __device__ __forceinline__ static Entry Group(const Problem& problem, int group) {
    const int start = EndOfGroup(problem.args, group - 1);
    return {group, start, max(EndOfGroup(problem.args, group) - start, 0)};
  }

  __device__ __forceinline__ static Entry Slot(const Problem& problem, int slot) {
    const Slots& slots = problem.slots;
    const int expert = slots.expert_of(slot);
    const bool has_expert = expert != slots.expert_of.none();
    if (slots.is_first && blockIdx.x == gridDim.x - 1) slots.rows[slot] = has_expert ? slot : -1;
    // Without an expert it is padding.
    return {expert, slot, has_expert || !problem.args.groups.may_skip_padding ? 1 : 0};
  }

  Entry entries_[kCapacity];
  BlockReduceStorage<int> scan_;
  int size_;
};

}  // namespace infini::ops::gpu::streaming::ragged
