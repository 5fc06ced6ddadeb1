#pragma once

// The two warps that fill the ragged streaming product's ring. One brings the weights. The other
// brings the tokens and fp8's scales, and so alone depends on the kernel just before.

#include <cstddef>
#include <cstdint>

#include "gpu/product/sm90/streaming/ragged/schedule.cuh"

namespace infini::ops::gpu::streaming::ragged {

// In this order, whatever starts after this kernel knows that all before it have ended.
__device__ __forceinline__ void WaitThenAllow() {
  WaitForPreviousKernel();
  AllowNextKernel();
}

// Calls `fill(address, full, first_k_tile, count)` for each of a tile's stages, once it is empty.
template <typename Fill>
__device__ __forceinline__ void FillStages(const Problem& problem, Barriers& barriers,
                                           RingCursor& cursor, const Tile& tile, Fill fill) {
#pragma unroll 1
  for (int first = 0; first < tile.k_tiles; first += tile.step, cursor.Advance(problem.stages)) {
    barriers.empty[cursor.stage].Wait(cursor.parity ^ 1);
    fill(RingAddress() + cursor.stage * problem.stage_bytes, barriers.full[cursor.stage], first,
         min(tile.step, tile.k_tiles - first));
  }
}

template <typename Input>
__device__ __forceinline__ void ProduceWeights(const Problem& problem, const Schedule& schedule,
                                               Barriers& barriers) {
  RingCursor cursor;
  schedule.ForEachTile(problem, [&](const Tile& tile) {
    const KTileLayout<Input> layout(tile.strips, tile.width);
    const auto fill = [&](uint32_t address, Mbarrier& full, int first, int count) {
      if (ElectOne()) {
        full.ArriveExpectTx(count * layout.input_offset);
#pragma unroll 1
        for (int i = first; i < first + count; ++i, address += layout.bytes) {
          TmaLoad5d(address, problem.weights[tile.strips - 1], full, i * kSwizzleColumns<Input>,
                    tile.first_strip, tile.group, CachePolicy::kEvictFirst);
        }
      }
      __syncwarp();
    };
    FillStages(problem, barriers, cursor, tile, fill);
  });
}

// The scales of a tile. TMA cannot follow every stride, so a lane copies every 32nd.
class ScaleCopier {
 public:
  __device__ __forceinline__ ScaleCopier(const Problem& problem, const Tile& tile)
      : a_(problem.args.a.scales), b_(problem.args.b.scales), tokens_(tile.tokens) {
    // Past the tile's end, they are its last strip's and token's again.
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      const int strip = tile.first_strip + min((i * 32 + Lane()) / kStripRows, tile.strips - 1);
      const unsigned row = problem.WeightRow(strip, Lane() % kStripRows);
      of_rows_[i] = b_.AddressOf(tile.group, row);
    }
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      if (i * 32 >= tokens_) break;
      const int token = tile.first_token + min(i * 32 + Lane(), tile.tokens - 1);
      of_tokens_[i] = a_.AddressOf(0, problem.rows_per_input.Quotient(token));
    }
  }

  __device__ __forceinline__ void PrefetchRows() const {
#pragma unroll
    for (const float* scale : of_rows_) Prefetch(scale);
  }

  __device__ __forceinline__ void CopyNextKTile(uint32_t scales) {
    const uint32_t own = scales + Lane() * sizeof(float);
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      CpAsync4(own + offsetof(KTileScales, rows) + i * 32 * sizeof(float), of_rows_[i]);
      of_rows_[i] += b_.depth_stride;
    }
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      if (i * 32 >= tokens_) break;
      CpAsync4(own + offsetof(KTileScales, tokens) + i * 32 * sizeof(float), of_tokens_[i]);
      of_tokens_[i] += a_.depth_stride;
    }
  }

 private:
  static_assert(FactorScales::kBlock == kSwizzleBytes);
  static constexpr int kRowCopies = kTileStrips * kStripRows / 32;
  static constexpr int kTokenCopies = kMaxTokens / 32;

  const FactorScales& a_;
  const FactorScales& b_;
  const int tokens_;
  const float* of_rows_[kRowCopies];
  const float* of_tokens_[kTokenCopies] = {};
};

// The tokens past a tile's last are another group's, and only reach sums that nobody stores.
template <typename Input>
__device__ __forceinline__ void ProduceInput(const Problem& problem, const Schedule& schedule,
                                             Barriers& barriers) {
  constexpr bool kHasScales = KTileLayout<Input>::kHasScales;
  RingCursor cursor;
  schedule.ForEachTile(problem, [&](const Tile& tile) {
    const KTileLayout<Input> layout(tile.strips, tile.width);
    const auto row = static_cast<int>(problem.rows_per_input.Quotient(tile.first_token));
    ScaleCopier scales(problem, tile);
    if (kHasScales && problem.is_settled && tile.k_tiles > 0) scales.PrefetchRows();
    const auto fill = [&](uint32_t address, Mbarrier& full, int first, int count) {
      if (ElectOne()) {
        full.ArriveExpectTx(count * (layout.scales_offset - layout.input_offset));
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          TmaLoad(address + i * layout.bytes + layout.input_offset, problem.input[tile.width], full,
                  (first + i) * kSwizzleColumns<Input>, row, 0, CachePolicy::kEvictNormal);
        }
      }
      __syncwarp();
      if constexpr (kHasScales) {
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          scales.CopyNextKTile(address + i * layout.bytes + layout.scales_offset);
        }
        full.ArriveAfterCpAsync();
      }
    };
    WaitThenAllow();
    FillStages(problem, barriers, cursor, tile, fill);
  });
  WaitThenAllow();  // Also in a block without a tile.
  CpAsyncCommit();
  CpAsyncWait<0>();
}

}  // namespace infini::ops::gpu::streaming::ragged
