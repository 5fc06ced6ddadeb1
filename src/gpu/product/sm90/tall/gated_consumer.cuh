#pragma once

// The tall product's consumer for 16-bit factors, which adds the addend and applies the gate.

#include <cstdint>

#include "gpu/base/vector.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/sm90/tall/consumer.cuh"

namespace infini::ops::gpu::tall {

template <typename Shape>
class GatedConsumer : Consumer<Shape> {
 public:
  using Consumer<Shape>::Consumer;

  __device__ __forceinline__ void Run() {
    ForEachTile(problem_, Shape::kOutColumns, [&](const Tile& tile) {
      this->Multiply(sums_, problem_.k_tiles);
      const Tile own = this->OwnRows(tile);
      if (own.rows <= 0) return;
      Finish(own);
      this->Store(own, pairs_);
    });
    TmaStoreWaitRead<0>();
  }

 private:
  using T = typename Shape::T;
  using Consumer<Shape>::kSums;
  using Consumer<Shape>::problem_;
  static constexpr int kOutPairs = Shape::kOutColumns / 4;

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
      rows[i] = args_.epilogue.addend.At<const T>(tile.group, row, 0) + column;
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

  const Product::Args& args_ = problem_.args;
  float sums_[kSums] = {};     // Left undefined, they make CUDA 12.4 serialize `wgmma`.
  uint32_t pairs_[kSums / 2];  // The addends, and then the results.
};

}  // namespace infini::ops::gpu::tall
