#pragma once

// What every consumer warp of the tall product does: it walks the ring with its warpgroup, and
// sends its 16 rows of each tile out through shared memory.

#include <cstdint>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/product/sm90/tall/problem.cuh"

namespace infini::ops::gpu::tall {

template <typename Shape>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, Shared<Shape>& shared, int warp)
      : problem_(problem), shared_(shared), warp_(warp) {}

 protected:
  using T = typename Shape::T;
  static constexpr int kSums = Shape::kColumns / 2;
  static constexpr int kStages = Shared<Shape>::kStages;

  struct Operands {
    uint64_t a, b;
  };

  // The descriptors of the current stage.
  __device__ __forceinline__ Operands Describe() const {
    const uint32_t bytes = cursor_.stage * sizeof(shared_.stages[0]);
    return {AdvanceDescriptor(first_.a, bytes), AdvanceDescriptor(first_.b, bytes)};
  }

  __device__ __forceinline__ Mbarrier& Full() const { return shared_.ring.full[cursor_.stage]; }

  // Tells each producer that copies to this block.
  __device__ __forceinline__ void Release(int stage) {
    if (releases_) shared_.ring.empty[stage].ArriveInBlock(released_block_);
  }

  // Starts the product of one k-tile.
  template <int kCount>
  __device__ __forceinline__ static void Start(SumOf<T> (&sums)[kCount], uint64_t a, uint64_t b,
                                               bool accumulate) {
    WgmmaFence();
#pragma unroll
    for (int bytes = 0; bytes < kSwizzleBytes; bytes += kWgmmaDepthBytes) {
      Wgmma<T>(sums, AdvanceDescriptor(a, bytes), AdvanceDescriptor(b, bytes),
               accumulate || bytes > 0);
    }
    WgmmaCommit();
  }

  // The whole sum, on the tensor cores. It has at least one k-tile.
  __device__ __forceinline__ void Multiply(SumOf<T> (&sums)[kSums], int k_tiles) {
    PinRegisters(sums);
    int previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, cursor_.Advance(kStages)) {
      const Operands operands = Describe();
      Full().Wait(cursor_.parity);
      Start(sums, operands.a, operands.b, /*accumulate=*/k_tile > 0);
      WgmmaWait<1>();
      if (k_tile > 0) Release(previous);
      previous = cursor_.stage;
    }
    WgmmaWait<0>();
    PinRegisters(sums);
    Release(previous);
  }

  // The part of a tile that this warp stores.
  __device__ __forceinline__ Tile OwnRows(Tile tile) const {
    tile.row += warp_ * kWarpRows;
    tile.rows -= warp_ * kWarpRows;
    return tile;
  }

  // Pair `i` is the results of accumulators `2 * i` and the next. They leave in rounds, each of
  // which fills all of the warp's buffers.
  __device__ __forceinline__ void Store(const Tile& own, const uint32_t* pairs) {
    constexpr int kRoundColumns = Shared<Shape>::kStoreBuffers * kStoreColumns;
    // TMA stops at the end of `out`, but not at that of a ragged group.
    const bool is_bulk =
        problem_.has_out_map && (own.rows >= kWarpRows || !problem_.args.groups.is_ragged);
    const int group = problem_.args.out.group_stride == 0 ? 0 : own.group;
    auto& buffers = shared_.out[warp_];
#pragma unroll
    for (int first = 0; first < Shape::kOutColumns; first += kRoundColumns) {
      const int count = min(kRoundColumns, Shape::kOutColumns - first);
      TmaStoreWaitRead<0>();
      __syncwarp();
#pragma unroll
      for (int column = 0; column < count; column += 16) {
        const uint32_t* const four = pairs + (first + column) / 4;
        StoreBuffer& buffer = buffers[column / kStoreColumns];
        StMatrix(SharedAddress(&buffer.at(lane_ % 16, column % kStoreColumns / 8 + lane_ / 16)),
                 {four[0], four[1], four[2], four[3]});
      }
      FenceProxyAsync();
      __syncwarp();
      if (!Shape::kIsGated && !is_bulk) {
        StoreElements(own, first, min(count, own.columns - first));
      } else if (lane_ == 0) {
#pragma unroll
        for (int column = 0; column < count; column += kStoreColumns) {
          TmaStore(problem_.out, SharedAddress(&buffers[column / kStoreColumns]),
                   own.column + first + column, own.row, group);
        }
        TmaStoreCommit();
      }
    }
  }

  const Problem& problem_;
  Shared<Shape>& shared_;
  const int warp_;
  const int lane_ = Lane();
  RingCursor cursor_;

 private:
  // The buffers hold `count` of the tile's columns, from `first` on.
  __device__ __forceinline__ void StoreElements(const Tile& own, int first, int count) {
    const MatrixView& out = problem_.args.out;
#pragma unroll 1
    for (int column = lane_; column < count; column += 32) {
      StoreBuffer& buffer = shared_.out[warp_][column / kStoreColumns];
      uint16_t* element = out.At<uint16_t>(0, own.row, own.column + first + column);
#pragma unroll 4
      for (int row = 0; row < min(own.rows, kWarpRows); ++row, element += out.row_stride) {
        const uint4& chunk = buffer.at(row, column % kStoreColumns / 8);
        *element = reinterpret_cast<const uint16_t*>(&chunk)[column % 8];
      }
    }
  }

  const Operands first_{WgmmaDescriptor(SharedAddress(shared_.stages[0].a.rows[0][warp_ / 4 * 64])),
                        WgmmaDescriptor(SharedAddress(&shared_.stages[0].b))};
  const bool releases_ = lane_ < (problem_.plan.cluster.multicasts() ? 2 : 1);
  const uint32_t released_block_ = ClusterRank() ^ (lane_ & releases_);
};

}  // namespace infini::ops::gpu::tall
