#pragma once

// Scratch memory for the tiles whose keys are split between shares (see plan.cuh).
//
// Only the first and the last piece of a share can be a part of a tile, so each block that has a
// share gets room for two parts, whatever the size of the batch: 17 MB on an H100 for heads of 128.

#include <cstddef>

#include "gpu/attention/sm90/prefill/tiling.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/launch.h"

namespace infini::ops::gpu::prefill {

class TileParts {
 public:
  // A row has room for `value_dim` sums. With one share nothing is split.
  TileParts(const Tiling& tiling, int value_dim, int max_shares)
      : blocks_(max_shares > 1 ? max_shares * tiling.cluster_size() : 0),
        cluster_size_(tiling.cluster_size()),
        block_rows_(tiling.consumers() * kStripRows),
        row_quads_(value_dim / Quad::kSize) {}

  size_t size_bytes() const {
    return num_rows() * (row_quads_ * sizeof(Quad) + sizeof(SoftmaxState)) +
           blocks_ * sizeof(HopperTile);
  }

  void PlaceAt(void* memory) {
    quads_ = static_cast<Quad*>(memory);
    states_ = reinterpret_cast<SoftmaxState*>(quads_ + num_rows() * row_quads_);
    first_tiles_ = reinterpret_cast<HopperTile*>(states_ + num_rows());
  }

  // Those that may have a share.
  INFINI_OPS_HOST_DEVICE int blocks() const { return blocks_; }

  // Each of them must write this, so that the merge can find the parts.
  __device__ HopperTile& first_tile(int block) const { return first_tiles_[block]; }

  // The first row of what `block` leaves of `tile`.
  __device__ int FirstRow(const HopperTile& tile, int block) const {
    const bool starts_tile = block < (tile.first_share + 1) * cluster_size_;
    return (2 * block + (starts_tile ? 1 : 0)) * block_rows_;
  }
  __device__ SoftmaxState& softmax(int row) const { return states_[row]; }
  __device__ Quad* quads(int row) const { return quads_ + row * row_quads_; }

 private:
  size_t num_rows() const { return size_t{2} * blocks_ * block_rows_; }

  Quad* quads_ = nullptr;
  SoftmaxState* states_ = nullptr;
  HopperTile* first_tiles_ = nullptr;
  int blocks_;
  int cluster_size_;
  int block_rows_;
  int row_quads_;
};

// Merges the parts of every split tile, in the order of their keys, into `out` and `lse`.
void MergeTileParts(const Context& context, const Attention::Args& args, const Tiling& tiling,
                    const TileParts& parts);

}  // namespace infini::ops::gpu::prefill
