#pragma once

// The ragged product's consumer for 16-bit factors. It is transposed: the weights take the side of
// `wgmma` that is fixed at 64, and the rows the side that may be any multiple of 16. There is a
// loop over the sum for each such height, so no tile is half empty.

#include <cstdint>

#include "gpu/base/sm90/fragment.cuh"
#include "gpu/product/sm90/tall/ragged/consumer.cuh"

namespace infini::ops::gpu::tall::ragged {

template <typename Shape>
class HalfConsumer : Consumer<Shape> {
 public:
  using Consumer<Shape>::Consumer;

  __device__ __forceinline__ void Run() {
    const auto visit = [&](const QueuedTile<Shape>& queued) __attribute__((always_inline)) {
      const Tile& tile = queued.tile;
      const int rows = Uniform(tile.rows), k_tiles = Uniform(tile.k_tiles);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        biases_[i / 2][i % 2] = problem_.BiasOf(tile, LineOf(i / 2, i % 2));
#pragma unroll
      for (int i = 0; i < Shape::kMostRows; ++i) sums_[i % 2][i / 2] = 0;
      if (k_tiles > 0) Multiply<1, Shape::kMostRows / Shape::kRowStep>(rows, k_tiles);
      if (is_gated_) {
        this->template WithGate<T>([&](const auto& gate) { StoreGated(tile, rows, gate); });
      } else {
        StorePlain(tile, rows);
      }
    };
    this->ForOwnTiles(visit, [] {});
  }

 private:
  using T = typename Shape::T;
  template <int kChunks>
  using Writer = typename Consumer<Shape>::template Writer<kChunks>;
  using Consumer<Shape>::problem_;
  using Consumer<Shape>::warp_;
  using Consumer<Shape>::cursor_;

  // The tile's line of which this thread has sums in `half` of one of its two products. With a
  // gate, each product has a box. Otherwise they take eight lines in turn, which gives a warp 32
  // neighbouring columns.
  __device__ __forceinline__ int LineOf(int product, int half) const {
    const int within = warp_ % 4 * kWarpRows + 8 * half;
    return this->FirstBox() * kBoxLines + AccumulatorRow(0) +
           (is_gated_ ? within + product * kBoxLines : 2 * within + 8 * product);
  }

  // Finds the loop for `rows` by bisection, among heights from `kLeast` to `kMost` steps.
  template <int kLeast, int kMost>
  __device__ __forceinline__ void Multiply(int rows, int k_tiles) {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 2;
      if (rows <= kMiddle * Shape::kRowStep) return Multiply<kLeast, kMiddle>(rows, k_tiles);
      Multiply<kMiddle + 1, kMost>(rows, k_tiles);
    } else {
      using Used = float[kMost * Shape::kRowStep / 2];
      Multiply(reinterpret_cast<Used&>(sums_[0]), reinterpret_cast<Used&>(sums_[1]), k_tiles);
    }
  }

  template <int kSums>
  __device__ __forceinline__ void Multiply(float (&first)[kSums], float (&second)[kSums],
                                           int k_tiles) {
    // Without a gate, the descriptor's stride from eight lines to the next eight is doubled.
    const uint64_t weights =
        this->weights_ + (is_gated_ ? 0 : uint64_t{kSwizzleAlignment / 16} << 32);
    const int second_bytes = is_gated_ ? kBoxLines * kSwizzleBytes : kSwizzleAlignment;
    PinRegisters(first);
    PinRegisters(second);
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles, cursor_.Advance(kStages)) {
      this->WaitForStage();
      WgmmaFence();
#pragma unroll
      for (int bytes = 0; bytes < kSwizzleBytes; bytes += kWgmmaDepthBytes) {
        const uint64_t rows = this->InStage(this->rows_, bytes);
        Wgmma<T>(first, this->InStage(weights, bytes), rows, /*accumulate=*/true);
        Wgmma<T>(second, this->InStage(weights, second_bytes + bytes), rows, /*accumulate=*/true);
      }
      WgmmaCommit();
      // The other warpgroup covers this wait. Holding the stage until the next has come would cost
      // up to 6% on an H100, where memory is the bound.
      WgmmaWait<0>();
      this->Release(cursor_.stage);
    }
    PinRegisters(first);
    PinRegisters(second);
  }

  // Sums `i` and the next, which are of one line and two rows, with their bias and rounded.
  __device__ __forceinline__ uint32_t Pair(int product, int i) const {
    const float bias = biases_[product][i / 2 % 2];
    return PackPair<T>(sums_[product][i] + bias, sums_[product][i + 1] + bias);
  }

  __device__ __forceinline__ void StorePlain(const Tile& tile, int rows) const {
    const Writer<4> writer(*this, tile, 0, tile.column + 32 * warp_);
#pragma unroll
    for (int first = 0; first < Shape::kMostRows; first += kWarpRows) {
      if (first >= rows) break;
#pragma unroll
      for (int row = 0; row < kWarpRows; row += 8) {
        const int i = (first + row) / 2;
        StMatrixTrans(this->BufferAddress(row + Lane() % 8, Lane() / 8),
                      {Pair(0, i), Pair(1, i), Pair(0, i + 2), Pair(1, i + 2)});
      }
      writer.Write(first, 0);
    }
  }

  template <typename GateOfPairs>
  __device__ __forceinline__ void StoreGated(const Tile& tile, int rows,
                                             const GateOfPairs& gate) const {
    const Writer<2> writer(*this, tile, 0, tile.column + 16 * warp_);
#pragma unroll
    for (int first = 0; first < Shape::kMostRows; first += kWarpRows) {
      if (first >= rows) break;
      const auto gated = [&](int i) {
        return gate(Pair(0, first / 2 + i), Pair(1, first / 2 + i));
      };
      StMatrixTrans(this->BufferAddress(Lane() / 16 * 8 + Lane() % 8, Lane() / 8 % 2 * 2),
                    {gated(0), gated(2), gated(4), gated(6)});
      writer.Write(first, 0);
    }
  }

  const bool is_gated_ = problem_.args.epilogue.is_gated;
  float biases_[2][2];
  float sums_[2][Shape::kMostRows / 2];  // Sum `i` is of row `AccumulatorColumn(i)`.
};

}  // namespace infini::ops::gpu::tall::ragged
