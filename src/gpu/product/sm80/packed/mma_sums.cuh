#pragma once

// A warp's sums with `mma.sync`. Weights take the instruction's 16-row side and tokens its 8-column
// side, and each operand of input that the warp loads serves all of its strips.

#include <cstdint>

#include "gpu/base/sm80/ptx.cuh"
#include "gpu/product/sm80/packed/decoders.cuh"
#include "gpu/product/sm80/packed/work.cuh"

namespace infini::ops::gpu::packed {

// Where 16-byte chunk `chunk` of row `row` of a stage's input is.
__device__ __forceinline__ int InputOffset(int row, int chunk) {
  return row * kInputRowBytes + (chunk ^ row % 8) * kVectorBytes;
}

template <typename T, int kTokens>
class MmaSums {
 public:
  static constexpr int kMostWarps = MostWarps(false, kTokens);
  static constexpr int kMostThreads = (kMostWarps + 1) * kWarpSize;  // With Hopper's producer.
  static constexpr bool kUsesWgmma = false;

  __device__ __forceinline__ MmaSums(const Problem& problem, WarpPlace warp)
      : format_(problem.args.b.format),
        strip_bytes_(problem.plan.depth_warps * format_.tile_bytes) {
    const Plan& plan = problem.plan;
    weights_ =
        plan.input_bytes() + warp.row * kMmaStrips * strip_bytes_ + warp.depth * format_.tile_bytes;
    const int token = min(Lane() % 8, plan.input_tokens - 1);
#pragma unroll
    for (int half = 0; half < kInputRowsPerTile; ++half) {
      const int row = (kInputRowsPerTile * warp.depth + half) * plan.input_tokens + token;
      input_[half] = InputOffset(row, Lane() / 8);
    }
  }

  // Adds this warp's tiles of a stage.
  template <typename Decoder>
  __device__ __forceinline__ void Add(const char* stage) {
    static_assert(kMmaStrips == 2);
    Decoder decoders[] = {{stage + weights_, format_}, {stage + weights_ + strip_bytes_, format_}};
    // With few tokens a tile has far fewer sums to scale than weights.
    constexpr bool kScalesSums = Decoder::kHasTileScales && kTokens <= 16;
    float unscaled[kMmaStrips][kTokens / 2] = {};
    auto& sums = kScalesSums ? unscaled : of;
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      Fragments weights[kMmaStrips];
#pragma unroll
      for (int strip = 0; strip < kMmaStrips; ++strip) {
        if constexpr (kScalesSums) {
          decoders[strip].DecodeUnscaled(block, weights[strip]);
        } else {
          decoders[strip].Decode(block, weights[strip]);
        }
      }
      const uint32_t rows = SharedAddress(stage) + (input_[block / 2] ^ block % 2 * 64);
#pragma unroll
      for (int token = 0; token < kTokens; token += 8) {
        uint32_t input[4];
        LdMatrix(input, rows + token * kInputRowBytes);
#pragma unroll
        for (int i = 0; i < 2 * kMmaStrips; ++i) {
          const int strip = i % kMmaStrips, half = i / kMmaStrips;
          Mma<T>(sums[strip] + token / 2, weights[strip][half], input[2 * half],
                 input[2 * half + 1]);
        }
      }
    }
    if constexpr (kScalesSums) {
#pragma unroll
      for (int strip = 0; strip < kMmaStrips; ++strip) {
        const float2 scales = decoders[strip].TileScales();
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) {
          const float scale = AccumulatorRowStep(i) == 0 ? scales.x : scales.y;
          of[strip][i] = fmaf(unscaled[strip][i], scale, of[strip][i]);
        }
      }
    }
  }

  float of[kMmaStrips][kTokens / 2] = {};

 private:
  const PackedFormat& format_;
  int strip_bytes_;  // Within a stage, as the offsets below are.
  int weights_;
  int input_[kInputRowsPerTile];
};

}  // namespace infini::ops::gpu::packed
