#pragma once

// A warp of the tall product that multiplies, and sends its 16 rows of each tile out through TMA.

#include <cstdint>
#include <type_traits>

#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/product/epilogue.cuh"
#include "gpu/product/layout.h"
#include "gpu/product/sm90/tall/problem.cuh"

namespace infini::ops::gpu::tall {

template <typename Shape>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, Shared<Shape>& shared, int warp)
      : problem_(problem), args_(problem.args), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void Run() {
    for (int number = blockIdx.x; number < problem_.plan.tiles; number += gridDim.x) {
      const int slabs = CeilDiv(static_cast<int>(args_.k), kSlabColumns);
      std::is_same_v<T, Half> ? MultiplyInStretches(slabs) : Multiply(0, slabs);
      Tile tile(problem_, number, Shape::kOutColumns);
      tile.row += warp_ * kWarpRows;
      if (tile.row >= args_.m) continue;
      Round(tile);
      Store(tile);
    }
    TmaStoreWaitRead<0>();
  }

 private:
  using T = typename Shape::T;
  static constexpr int kSums = Shape::kColumns / 2;
  static constexpr int kOutPairs = Shape::kOutColumns / 4;

  __device__ __forceinline__ void Multiply(int first_slab, int end_slab) {
    constexpr bool kIsRowMajor = Shape::kKind == Kind::kRowMajor;
    PinRegisters(sums_);
    int previous = 0;
#pragma unroll 1
    for (int slab = first_slab; slab < end_slab; ++slab, position_.Advance()) {
      auto& stage = shared_.stages[position_.slot];
      const uint64_t a = WgmmaDescriptor(SharedAddress(stage.a.rows[0][warp_ / 4 * 64]));
      const uint64_t b =
          WgmmaDescriptor(SharedAddress(&stage.b), kIsRowMajor ? kSlabColumns * kSlabRowBytes : 16);
      shared_.ring.full[position_.slot].Wait(position_.parity);
      WgmmaFence();
#pragma unroll
      for (int term = 0; term < kSlabColumns; term += 16) {
        Wgmma<T, kIsRowMajor>(
            sums_, AdvanceDescriptor(a, term * sizeof(T)),
            AdvanceDescriptor(b, term * (kIsRowMajor ? kSlabRowBytes : sizeof(T))),
            slab > 0 || term > 0);
      }
      WgmmaCommit();
      WgmmaWait<1>();
      if (slab > first_slab && lane_ == 0) shared_.ring.empty[previous].Arrive();
      previous = position_.slot;
    }
    WgmmaWait<0>();
    PinRegisters(sums_);
    if (lane_ == 0) shared_.ring.empty[previous].Arrive();
  }

  // There are no registers for a second set of sums, but there are for their leading bits. The
  // small remainders are exact, and stay for the tensor cores to add to. So do infinities.
  __device__ __forceinline__ void MultiplyInStretches(int slabs) {
    constexpr int kStretch = kLongestTruncatedSum / kSlabColumns;
    uint32_t leading[kSums / 2] = {};  // As pairs of bf16.
    // The warpgroups pause at different times, so that the tensor cores do not.
    int end = min(slabs, warp_ < 4 ? kStretch : kStretch / 2);
    for (int first = 0;; first = end, end = min(slabs, end + kStretch)) {
      Multiply(first, end);
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        sums_[i] += ToFloat(ElementOf<BFloat16>(leading[i / 2], i % 2));
      if (end == slabs) return;
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        if (i % 2 == 0) leading[i / 2] = PackFinitePair(sums_[i], sums_[i + 1]);
        sums_[i] -= ToFloat(ElementOf<BFloat16>(leading[i / 2], i % 2));
      }
    }
  }

  __device__ static uint32_t PackFinitePair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  template <typename Element = T>
  __device__ static Element ElementOf(uint32_t pair, int index) {
    return Element{static_cast<uint16_t>(pair >> 16 * index)};
  }

  // Pair `i` is in row `8 * (i % 2)` and column `8 * (i / 2)`, counted from this lane's first.
  __device__ __forceinline__ void LoadAddends(const Tile& tile) {
    const int column = tile.column + lane_ % 4 * 2;
    const T* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(tile.row + lane_ / 4 + 8 * i, static_cast<int>(args_.m) - 1);
      rows[i] = args_.addend.At<const T>(tile.batch, row, 0) + column;
    }
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int ahead = i % kOutPairs / 2 * 8;
      const T* const pair = rows[i % 2] + i / kOutPairs * problem_.columns + ahead;
      if (column + ahead < problem_.columns) pairs_[i] = *reinterpret_cast<const uint32_t*>(pair);
    }
  }

  __device__ __forceinline__ void Round(const Tile& tile) {
#pragma unroll
    for (uint32_t& pair : pairs_) pair = 0;
    if (args_.addend.data != nullptr) LoadAddends(tile);
    const auto finish = [&](int i) {
      return fmaf(args_.beta, ToFloat(ElementOf(pairs_[i / 2], i % 2)), args_.alpha * sums_[i]);
    };
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) pairs_[i] = PackPair<T>(finish(2 * i), finish(2 * i + 1));
    if constexpr (Shape::kKind == Kind::kGated) {
#pragma unroll
      for (int i = 0; i < kOutPairs; ++i) {
        const auto gated = [&](int index) -> uint32_t {
          return SiluTimes(ElementOf(pairs_[i], index), ElementOf(pairs_[kOutPairs + i], index))
              .bits;
        };
        pairs_[i] = gated(0) | gated(1) << 16;
      }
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
  const MatrixProduct::Args& args_;
  Shared<Shape>& shared_;
  const int warp_;
  const int lane_ = static_cast<int>(threadIdx.x % 32);
  RingPosition<Shared<Shape>::kStages> position_;
  unsigned stores_ = 0;
  float sums_[kSums];
  uint32_t pairs_[kSums / 2];  // The addends, and then the results.
};

}  // namespace infini::ops::gpu::tall
