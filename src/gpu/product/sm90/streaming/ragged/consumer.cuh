#pragma once

// A warp of the ragged streaming product's two consumer warpgroups. It has one strip of each tile.

#include <cstdint>

#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/elementwise/activation.cuh"
#include "gpu/product/sm90/streaming/ragged/schedule.cuh"
#include "gpu/product/sm90/thread_scales.cuh"

namespace infini::ops::gpu::streaming::ragged {

template <typename Input>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, Barriers& barriers, int warp)
      : problem_(problem), barriers_(barriers), warp_(warp) {}

  __device__ __forceinline__ void Run(const Schedule& schedule) {
    schedule.ForEachTile(problem_, [&](const Tile& tile) {
      const bool has_strip = warp_ < tile.strips;
      float bias[2] = {};
      if (has_strip && tile.k_tiles > 0) LoadBias(tile, bias);
      const int strip_columns = problem_.args.epilogue.is_gated ? kStripRows / 2 : kStripRows;
      uint16_t* const out =
          problem_.args.out.At<uint16_t>(0, tile.first_token + AccumulatorColumn(0), 0) +
          (tile.first_strip + warp_) * strip_columns + AccumulatorRow(0);
      float sums[kMaxTokens / 2] = {};
      Multiply<0>(tile, sums);
      if (!has_strip) return;
      if constexpr (!Layout::kHasScales) {
        Store<Input>(tile, sums, bias, out);
      } else if (problem_.args.dtype == DataType::kFloat16) {
        Store<Half>(tile, sums, bias, out);
      } else {
        Store<BFloat16>(tile, sums, bias, out);
      }
    });
  }

 private:
  using Layout = KTileLayout<Input>;
  using Sums = float[kMaxTokens / 2];

  __device__ __forceinline__ void LoadBias(const Tile& tile, float (&bias)[2]) const {
    const MatrixView& addend = problem_.args.epilogue.addend;
    if (addend.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = problem_.WeightRow(tile.first_strip + warp_, AccumulatorRow(2 * i));
      bias[i] =
          LoadFloat(addend.data, problem_.args.AddendDataType(), addend.Offset(tile.group, 0, row));
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void Multiply(const Tile& tile, Sums& sums) {
    if constexpr (kWidth + 1 < kWidths) {
      if (tile.width > kWidth) return Multiply<kWidth + 1>(tile, sums);
    }
    const Layout layout(tile.strips, kWidth);
#pragma unroll 1
    for (int left = tile.k_tiles; left > 0; left -= tile.step, cursor_.Advance(problem_.stages)) {
      barriers_.full[cursor_.stage].Wait(cursor_.parity);
      if (first_strip_ < tile.strips) {
        AddStage<TokensOfWidth(kWidth)>(layout, min(left, tile.step), sums);
      }
      if (Layout::kHasScales || Lane() == 0) barriers_.empty[cursor_.stage].Arrive();
    }
  }

  // Tensor cores truncate their sums, so each stage has its own, which are then added in fp32. For
  // fp8 each k-tile has.
  template <int kTokens>
  __device__ __forceinline__ void AddStage(const Layout& layout, int k_tiles, Sums& sums) const {
    uint32_t k_tile = ring_ + cursor_.stage * problem_.stage_bytes;
    float part[kTokens / 2] = {};
    PinRegisters(part);
#pragma unroll 1
    do {
      const uint64_t weights = WgmmaDescriptor(k_tile + first_strip_ * kStripBytes);
      const uint64_t input = WgmmaDescriptor(k_tile + layout.input_offset);
      WgmmaFence();
#pragma unroll
      for (int bytes = 0; bytes < kSwizzleBytes; bytes += kWgmmaDepthBytes) {
        Wgmma<Input>(part, AdvanceDescriptor(weights, bytes), AdvanceDescriptor(input, bytes),
                     /*accumulate=*/!Layout::kHasScales || bytes > 0);
      }
      WgmmaCommit();
      if constexpr (Layout::kHasScales)
        AddScaled<kTokens>(k_tile + layout.scales_offset, part, sums);
      k_tile += layout.bytes;
    } while (--k_tiles > 0);
    if constexpr (!Layout::kHasScales) {
      WgmmaWait<0>();
      PinRegisters(part);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i] += part[i];
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void AddScaled(uint32_t address, float (&part)[kTokens / 2],
                                            Sums& sums) const {
    const auto& scales = *static_cast<const KTileScales*>(__cvta_shared_to_generic(address));
    LineScales<kTokens> held;
    held.Load([&](int row) { return scales.rows[warp_ * kStripRows + row]; },
              [&](int token) { return scales.tokens[token]; });
    WgmmaWait<0>();
    PinRegisters(part);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] = held.Add(i, part[i], sums[i]);
  }

  // The sums move up after each 8 tokens, so that the loop, and with it every activation, is
  // compiled once.
  template <typename T>
  __device__ __forceinline__ void Store(const Tile& tile, Sums& sums, const float (&bias)[2],
                                        uint16_t* out) const {
    const Epilogue& epilogue = problem_.args.epilogue;
    const std::int64_t stride = problem_.args.out.row_stride;
#pragma unroll 1
    for (int token = AccumulatorColumn(0); token < tile.tokens; token += 8, out += 8 * stride) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (token + i == tile.tokens) break;
        const T upper = FromFloat<T>(sums[i] + bias[0]),
                lower = FromFloat<T>(sums[2 + i] + bias[1]);
        if (epilogue.is_gated) {
          const float gated = ApplyGate<T>(epilogue.gate, ToFloat(upper), ToFloat(lower));
          out[i * stride] = FromFloat<T>(tile.k_tiles > 0 ? gated : 0).bits;
        } else {
          out[i * stride] = upper.bits;
          out[i * stride + 8] = lower.bits;
        }
      }
#pragma unroll
      for (int i = 4; i < kMaxTokens / 2; ++i) sums[i - 4] = sums[i];
    }
  }

  const Problem& problem_;
  Barriers& barriers_;
  const int warp_;
  const int first_strip_ = warp_ / kWarpgroupStrips * kWarpgroupStrips;  // Of its warpgroup.
  const uint32_t ring_ = Uniform(static_cast<int>(RingAddress()));
  RingCursor cursor_;
};

}  // namespace infini::ops::gpu::streaming::ragged
