#pragma once

// A warp of the tall product that multiplies, and sends its 16 rows of each tile out through TMA.

#include <cstdint>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/sm90/tall/problem.cuh"

namespace infini::ops::gpu::tall {

template <typename Shape>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, Shared<Shape>& shared, int warp)
      : problem_(problem), args_(problem.args), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void Run() {
    for (int number = blockIdx.x; number < problem_.plan.tiles; number += gridDim.x) {
      Multiply();
      Tile tile(problem_, number, Shape::kOutColumns);
      tile.row += warp_ * kWarpRows;
      if (tile.row >= args_.m) continue;
      Finish(tile);
      Store(tile);
    }
    TmaStoreWaitRead<0>();
  }

 private:
  using T = typename Shape::T;
  static constexpr int kSums = Shape::kColumns / 2;
  static constexpr int kOutPairs = Shape::kOutColumns / 4;

  __device__ __forceinline__ void Multiply() {
    const int k_tiles = CeilDiv(static_cast<int>(args_.k), Shape::kDepth);
    PinRegisters(sums_);
    int previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, cursor_.Advance(Shared<Shape>::kStages)) {
      auto& stage = shared_.stages[cursor_.stage];
      const uint64_t a = WgmmaDescriptor(SharedAddress(stage.a.rows[0][warp_ / 4 * 64]));
      const uint64_t b = WgmmaDescriptor(SharedAddress(&stage.b));
      shared_.ring.full[cursor_.stage].Wait(cursor_.parity);
      WgmmaFence();
#pragma unroll
      for (int bytes = 0; bytes < kSwizzleBytes; bytes += kWgmmaDepthBytes) {
        Wgmma<T>(sums_, AdvanceDescriptor(a, bytes), AdvanceDescriptor(b, bytes),
                 /*accumulate=*/k_tile > 0 || bytes > 0);
      }
      WgmmaCommit();
      WgmmaWait<1>();
      if (k_tile > 0 && lane_ == 0) shared_.ring.empty[previous].Arrive();
      previous = cursor_.stage;
    }
    WgmmaWait<0>();
    PinRegisters(sums_);
    if (lane_ == 0) shared_.ring.empty[previous].Arrive();
  }

  __device__ static T ElementOf(uint32_t pair, int index) {
    return T{static_cast<uint16_t>(pair >> 16 * index)};
  }

  // Pair `i` belongs to accumulators `2 * i` and the next.
  __device__ __forceinline__ void LoadAddends(const Tile& tile) {
    const int column = tile.column + AccumulatorColumn(0);
    const T* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(tile.row + AccumulatorRow(2 * i), static_cast<int>(args_.m) - 1);
      rows[i] = args_.epilogue.addend.At<const T>(tile.batch, row, 0) + column;
    }
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int ahead = AccumulatorColumnStep(2 * (i % kOutPairs));
      const T* const pair = rows[i % 2] + i / kOutPairs * problem_.columns + ahead;
      if (column + ahead < problem_.columns) pairs_[i] = *reinterpret_cast<const uint32_t*>(pair);
    }
  }

  __device__ __forceinline__ void Finish(const Tile& tile) {
    const Epilogue& epilogue = args_.epilogue;
#pragma unroll
    for (uint32_t& pair : pairs_) pair = 0;
    if (epilogue.addend.data != nullptr) LoadAddends(tile);
    const auto finish = [&](int i) {
      return ScaleAndAdd(epilogue, sums_[i], ToFloat(ElementOf(pairs_[i / 2], i % 2)));
    };
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) pairs_[i] = PackPair<T>(finish(2 * i), finish(2 * i + 1));
#pragma unroll
    for (int i = 0; i < kOutPairs; ++i) {
      const auto gated = [&](int index) -> uint32_t {
        return FusedGate(epilogue, ElementOf(pairs_[i], index),
                         ElementOf(pairs_[kOutPairs + i], index))
            .bits;
      };
      pairs_[i] = gated(0) | gated(1) << 16;
    }
  }

  __device__ __forceinline__ void Store(const Tile& tile) {
    constexpr int kBuffers = Shared<Shape>::kStoreBuffers;
#pragma unroll
    for (int column = 0; column < Shape::kOutColumns; column += kStoreColumns) {
      StoreBuffer& buffer = shared_.out[warp_][stores_++ % kBuffers];
      TmaStoreWaitRead<kBuffers - 1>();
      __syncwarp();
#pragma unroll
      for (int chunk = 0; chunk < kStoreColumns / 8; chunk += 2) {
        const uint32_t* const four = pairs_ + column / 4 + 2 * chunk;
        StMatrix(SharedAddress(&buffer.at(lane_ % 16, chunk + lane_ / 16)),
                 {four[0], four[1], four[2], four[3]});
      }
      FenceProxyAsync();
      __syncwarp();
      if (lane_ != 0) continue;
      TmaStore(problem_.out, SharedAddress(&buffer), tile.column + column, tile.row, tile.batch);
      TmaStoreCommit();
    }
  }

  const Problem& problem_;
  const Product::Args& args_;
  Shared<Shape>& shared_;
  const int warp_;
  const int lane_ = Lane();
  RingCursor cursor_;
  unsigned stores_ = 0;
  float sums_[kSums] = {};     // Left undefined, they make CUDA 12.4 serialize `wgmma`.
  uint32_t pairs_[kSums / 2];  // The addends, and then the results.
};

}  // namespace infini::ops::gpu::tall
