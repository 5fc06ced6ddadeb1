#pragma once

// The ragged product's consumer for fp8. A warpgroup multiplies its lines by one or two parts of 64
// rows. Tensor cores keep few bits of an fp8 sum, so each k-tile's is scaled and added in fp32, and
// the other warpgroup has the tensor cores meanwhile. Transposed, a thread would need the scales of
// 32 rows and not of four, and shared memory is too busy to deliver them.

#include "gpu/product/sm90/tall/ragged/consumer.cuh"
#include "gpu/product/sm90/thread_scales.cuh"

namespace infini::ops::gpu::tall::ragged {

template <typename Shape>
class Fp8Consumer : Consumer<Shape> {
 public:
  using Consumer<Shape>::Consumer;

  __device__ __forceinline__ void Run() {
    const auto visit = [&](const QueuedTile<Shape>& queued) {
      const int rows = Uniform(queued.tile.rows), k_tiles = Uniform(queued.tile.k_tiles);
#pragma unroll
      for (int i = 0; i < 2 * kSums; ++i) sums_[i % 2][i / 2] = 0;
      if (rows <= kPartRows) {
        Multiply<1>(k_tiles);
      } else {
        Multiply<2>(k_tiles);
      }
      if (problem_.has_column_terms && k_tiles > 0) ApplyTerms(queued.terms);
      if (problem_.args.dtype == DataType::kFloat16) {
        Store<Half>(queued.tile, rows);
      } else {
        Store<BFloat16>(queued.tile, rows);
      }
    };
    this->ForOwnTiles(visit, [&] { ReleaseScales(); });
  }

 private:
  using Consumer<Shape>::problem_;
  using Consumer<Shape>::shared_;
  using Consumer<Shape>::cursor_;
  static constexpr int kPartRows = Shape::kRowStep;
  static constexpr int kLines = 2 * kBoxLines;
  static constexpr int kSums = kLines / 2;

  // Within each part.
  __device__ __forceinline__ int FirstRow() const { return this->warp_ % 4 * kWarpRows; }

  __device__ __forceinline__ void ReleaseScales() {
    if (scale_cursor_.ends_half()) shared_.scales_empty[scale_cursor_.half()].Arrive();
    ++scale_cursor_.k_tiles;
  }

  template <int kParts>
  __device__ __forceinline__ void Multiply(int k_tiles) {
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles, cursor_.Advance(kStages)) {
      this->WaitForStage();
      const auto& scales = shared_.scales[scale_cursor_.stage()];
      RunScales<kLines, kBoxLines> held[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float unscaled[kSums];
        WgmmaFence();
#pragma unroll
        for (int bytes = 0; bytes < kSwizzleBytes; bytes += kWgmmaDepthBytes) {
          Wgmma<Float8E4M3>(unscaled,
                            this->InStage(this->rows_, part * kPartRows * kSwizzleBytes + bytes),
                            this->InStage(this->weights_, bytes), /*accumulate=*/bytes > 0);
        }
        WgmmaCommit();
        if (part == 0) {
#pragma unroll
          for (int i = 0; i < kParts; ++i) {
            held[i].Load([&](int row) { return scales.a[i * kPartRows + FirstRow() + row]; },
                         [&](int line) { return scales.b[this->FirstBox() + line / kBoxLines]; });
          }
          ReleaseScales();
        }
        WgmmaWait<0>();
        PinRegisters(unscaled);
        if (part == kParts - 1) this->Release(cursor_.stage);
#pragma unroll
        for (int i = 0; i < kSums; ++i)
          sums_[part][i] = held[part].Add(i, unscaled[i], sums_[part][i]);
        PinRegisters(sums_[part]);
      }
    }
  }

  __device__ __forceinline__ void ApplyTerms(const ColumnTerms* of_tile) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const ColumnTerms terms = of_tile[this->FirstBox() * kBoxLines + AccumulatorColumn(i)];
#pragma unroll
      for (auto& sums : sums_) sums[i] = fmaf(sums[i], terms.scale, terms.bias);
    }
  }

  template <typename Out>
  __device__ __forceinline__ void Store(const Tile& tile, int rows) const {
    const auto pair = [&](int part, int i) {
      return PackPair<Out>(sums_[part][i], sums_[part][i + 1]);
    };
    if (!problem_.args.epilogue.is_gated) return StoreColumns<kLines>(tile, rows, pair);
    this->template WithGate<Out>([&](const auto& gate) {
      StoreColumns<kBoxLines>(tile, rows, [&](int part, int i) {
        return gate(pair(part, i), pair(part, kSums / 2 + i));
      });
    });
  }

  // `results(part, i)` is the pair at the place of sums `i` and the next.
  template <int kColumns, typename Results>
  __device__ __forceinline__ void StoreColumns(const Tile& tile, int rows,
                                               const Results& results) const {
    const typename Consumer<Shape>::template Writer<4> writer(*this, tile, FirstRow(),
                                                              this->FirstColumn(tile));
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (part * kPartRows + FirstRow() >= rows) break;
#pragma unroll
      for (int first = 0; first < kColumns; first += kStoreColumns) {
#pragma unroll
        for (int column = 0; column < kStoreColumns; column += 16) {
          const int i = (first + column) / 2;
          StMatrix(
              this->BufferAddress(Lane() % 16, column / 8 + Lane() / 16),
              {results(part, i), results(part, i + 2), results(part, i + 4), results(part, i + 6)});
        }
        writer.Write(part * kPartRows, first);
      }
    }
  }

  ScaleCursor<Shape> scale_cursor_;
  float sums_[2][kSums];
};

}  // namespace infini::ops::gpu::tall::ragged
