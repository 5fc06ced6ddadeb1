#pragma once

// The warp of the ragged product that finds its block's tiles, ahead of the warps that need them.

#include <cstdint>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/product/sm80/group_walk.cuh"
#include "gpu/product/sm90/tall/ragged/problem.cuh"

namespace infini::ops::gpu::tall::ragged {

template <typename Shape>
class Scheduler {
 public:
  __device__ __forceinline__ Scheduler(const Problem& problem, Shared<Shape>& shared)
      : problem_(problem), shared_(shared) {}

  __device__ __forceinline__ void Run() {
    const auto tiles_of = [&](int rows) {
      return CeilDiv(rows, Shape::kMostRows) * problem_.tiles_across;
    };
    GroupWalk walk(problem_.args);
    GroupItem item{};
#pragma unroll 1
    for (int index = static_cast<int>(blockIdx.x);; index = Next(index)) {
      item = walk.Find(index, tiles_of);
      if (item.rows == 0) break;
      Publish(TileOf(item));
    }
    Publish({});
    // Each tile has led to one claim, so this was the last.
    if (problem_.claimed_tiles != nullptr && item.index == Blocks() - 1 && Lane() == 0) {
      *problem_.claimed_tiles = 0;
    }
  }

 private:
  __device__ __forceinline__ static int Blocks() { return static_cast<int>(gridDim.x); }

  // A block claims its next tile as late as it can, so tiles start in their order. Those with the
  // same weights then find them in the L2, however uneven the tiles before them were.
  __device__ __forceinline__ int Next(int index) {
    if (problem_.claimed_tiles == nullptr) return index + Blocks();
    shared_.tile_ending.Wait(ending_parity_);
    ending_parity_ ^= 1;
    if (Lane() == 0) index = Blocks() + atomicAdd(problem_.claimed_tiles, 1);
    return Uniform(index);
  }

  // A group's rows divide evenly among the fewest tiles that hold them. Tiles go
  // down a band and then across, so that those in flight together share their operands.
  __device__ __forceinline__ Tile TileOf(const GroupItem& item) const {
    const int rows = item.rows, index = item.index;
    constexpr int kBand = tall::Tile::kBandTiles;
    const int steps = CeilDiv(rows, Shape::kRowStep), tiles_down = CeilDiv(rows, Shape::kMostRows);
    const int above = index / (problem_.tiles_across * kBand) * kBand;
    const int height = min(kBand, tiles_down - above);
    const int within = index - above * problem_.tiles_across;
    const int down = above + within % height;
    const auto start = [&](int i) {
      return min(rows, (i * (steps / tiles_down) + min(i, steps % tiles_down)) * Shape::kRowStep);
    };
    Tile tile;
    tile.group = item.group;
    tile.row = item.first_row + start(down);
    tile.rows = start(down + 1) - start(down);
    tile.column = within / height * problem_.tile_columns;
    tile.k_tiles = item.group < problem_.args.groups.count ? problem_.k_tiles : 0;
    tile.is_alone = tiles_down == 1;
    return tile;
  }

  __device__ __forceinline__ void Publish(const Tile& tile) {
    QueuedTile<Shape>& queued = shared_.queue[cursor_.stage];
    shared_.queued.empty[cursor_.stage].Wait(cursor_.parity ^ 1);
    if (Lane() == 0) queued.tile = tile;
    if (tile.k_tiles > 0) {
      const int32_t* const sources = problem_.args.groups.sources;
#pragma unroll
      for (int i = 0; i < Shape::kMostRows; i += 32) {
        const int row = tile.row + min(i + Lane(), tile.rows - 1);
        const int source = sources == nullptr ? row : sources[row];
        if (i + Lane() < Shape::kMostRows) queued.sources[i + Lane()] = source;
      }
      if (Shape::kIsFp8 && problem_.has_column_terms) LoadTerms(tile, queued.terms);
    }
    shared_.queued.full[cursor_.stage].Arrive();
    cursor_.Advance(Shared<Shape>::kQueued);
  }

  __device__ __forceinline__ void LoadTerms(const Tile& tile, ColumnTerms* terms) const {
    const FactorScales& scales = problem_.args.b.scales;
#pragma unroll 4
    for (int line = Lane(); line < kTileLines; line += 32) {
      const float scale =
          problem_.has_column_scales ? scales.At(tile.group, problem_.LineOf(tile, line)) : 1;
      terms[line] = {scale, problem_.BiasOf(tile, line)};
    }
  }

  const Problem& problem_;
  Shared<Shape>& shared_;
  RingCursor cursor_;
  uint32_t ending_parity_ = 0;
};

}  // namespace infini::ops::gpu::tall::ragged
