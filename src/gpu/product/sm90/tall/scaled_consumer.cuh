#pragma once

// The tall product's consumer for 8-bit factors. int8's sums are exact, and are scaled at the end.
// Tensor cores keep few bits of an fp8 sum, so each k-tile's is scaled and added in fp32, and the
// other warpgroup has the tensor cores meanwhile.

#include <cstdint>
#include <type_traits>

#include "gpu/base/vector.cuh"
#include "gpu/product/sm90/cluster_sums.cuh"
#include "gpu/product/sm90/tall/consumer.cuh"
#include "gpu/product/sm90/thread_scales.cuh"

namespace infini::ops::gpu::tall {

template <typename Shape>
class ScaledConsumer : Consumer<Shape> {
 public:
  using Consumer<Shape>::Consumer;

  __device__ __forceinline__ void Run() {
    ForEachTile(problem_, Shape::kColumns, [&](const Tile& tile) {
      const Tile own = this->OwnRows(tile);
      const int k_tiles = Uniform(tile.k_tiles);
      if (Uniform(k_tiles == 0 && own.rows <= 0)) return;
#pragma unroll
      for (Sum& sum : sums_) sum = 0;
      if (Uniform(k_tiles == 0 || tile.rows <= warp_ / 4 * 64)) {
        Skip(k_tiles);
      } else if constexpr (Shape::kIsFp8) {
        MultiplyAndScale(k_tiles);
      } else {
        LoadRowScales(own);
        this->Multiply(sums_, k_tiles);
      }
      const int splits = problem_.plan.cluster.splits;
      const bool is_finisher =
          splits == 1 || TotalAcrossCluster<kConsumerThreads>(sums_, shared_.stages, splits);
      if (is_finisher) Finish(own, /*has_terms=*/problem_.has_column_terms && k_tiles > 0);
    });
    if (problem_.plan.cluster.splits > 1) LeaveCluster();
    TmaStoreWaitRead<0>();
  }

 private:
  using Sum = SumOf<typename Shape::T>;
  using Consumer<Shape>::kSums;
  using Consumer<Shape>::kStages;
  using Consumer<Shape>::problem_;
  using Consumer<Shape>::shared_;
  using Consumer<Shape>::warp_;
  using Consumer<Shape>::cursor_;

  // Registers hold the sums, and those of one k-tile for up to this many of the columns.
  static constexpr int kPartColumns =
      Shape::kColumns <= 192 ? Shape::kColumns : Shape::kColumns / 2;
  using Scales = std::conditional_t<Shape::kScaleColumns == 1, LineScales<Shape::kColumns>,
                                    RunScales<Shape::kColumns, Shape::kScaleColumns>>;

  __device__ __forceinline__ void ReleaseScales() {
    if (scale_cursor_.ends_half()) shared_.scales_empty[scale_cursor_.half()].Arrive();
    ++scale_cursor_.k_tiles;
  }

  // For a warpgroup with nothing to multiply.
  __device__ __forceinline__ void Skip(int k_tiles) {
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles, cursor_.Advance(kStages)) {
      this->Full().Wait(cursor_.parity);
      __syncwarp();
      this->Release(cursor_.stage);
      if (Shape::kIsFp8) ReleaseScales();
    }
  }

  __device__ __forceinline__ void MultiplyAndScale(int k_tiles) {
    auto operands = this->Describe();
    bool is_full = false;
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) {
      if (!is_full) this->Full().Wait(cursor_.parity);
      const int stage = cursor_.stage;
      const auto& scales = shared_.scales[scale_cursor_.stage()];
      Scales held;
#pragma unroll
      for (int first = 0; first < Shape::kColumns; first += kPartColumns) {
        float part[kPartColumns / 2];
        const uint64_t b = AdvanceDescriptor(operands.b, first * kSwizzleBytes);
        this->Start(part, operands.a, b, /*accumulate=*/false);
        if (first == 0) {
          held.Load([&](int row) { return scales.a[warp_ * kWarpRows + row]; },
                    [&](int column) { return scales.b[column / Shape::kScaleColumns]; });
        }
        const bool is_last = first + kPartColumns == Shape::kColumns;
        if (is_last) {  // While the tensor cores work, so that the next product starts sooner.
          ReleaseScales();
          cursor_.Advance(kStages);
          operands = this->Describe();
          asm volatile("" : "+l"(operands.a), "+l"(operands.b));  // Keeps it here.
        }
        WgmmaWait<0>();
        PinRegisters(part);
        if (is_last) {
          this->Release(stage);
          is_full = this->Full().Test(cursor_.parity);
        }
#pragma unroll
        for (int i = 0; i < kPartColumns / 2; ++i) {
          const int at = first / 2 + i;
          sums_[at] = held.Add(at, part[i], sums_[at]);
        }
        PinRegisters(sums_);
      }
    }
  }

  __device__ __forceinline__ void LoadRowScales(const Tile& own) {
    const Product::Args& args = problem_.args;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(own.row + AccumulatorRow(2 * i), static_cast<int>(args.m) - 1);
      row_scales_[i] = args.a.scales.At(0, row);
    }
  }

  __device__ __forceinline__ void Finish(const Tile& own, bool has_terms) {
    float results[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      results[i] = static_cast<float>(sums_[i]);
      if (!Shape::kIsFp8) results[i] *= row_scales_[i / 2 % 2];
    }
    if (has_terms) {
      shared_.columns_full.Wait(columns_parity_);
      columns_parity_ ^= 1;
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const ColumnTerms terms = shared_.columns[AccumulatorColumn(i)];
        results[i] = fmaf(results[i], terms.scale, terms.bias);
      }
      shared_.columns_empty.Arrive();
    }
    if (Uniform(own.rows <= 0)) return;
    uint32_t pairs[kSums / 2];
    const auto pack = [&](auto zero) {
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        pairs[i] = PackPair<decltype(zero)>(results[2 * i], results[2 * i + 1]);
      }
    };
    if (problem_.args.dtype == DataType::kFloat16) {
      pack(Half{});
    } else {
      pack(BFloat16{});
    }
    this->Store(own, pairs);
  }

  Sum sums_[kSums];
  float row_scales_[2] = {};  // Of int8.
  ScaleCursor<Shape> scale_cursor_;
  uint32_t columns_parity_ = 0;
};

}  // namespace infini::ops::gpu::tall
