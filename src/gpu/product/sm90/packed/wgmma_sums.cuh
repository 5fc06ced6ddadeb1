#pragma once

// A warpgroup's sums with `wgmma`. Only its left operand can come from registers, so that is the
// decoded weights, a strip for each warp. It reads the input straight from shared memory.

#include <cstdint>

#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/product/sm80/packed/decoders.cuh"
#include "gpu/product/sm80/packed/work.cuh"

namespace infini::ops::gpu::packed {

template <typename T, int kTokens>
class WgmmaSums {
 public:
  static constexpr int kMostWarps = MostWarps(true, kTokens);
  static constexpr bool kUsesWgmma = true;
  // The producer has a warpgroup to itself, which hands most of its registers to these.
  static constexpr int kMostThreads = (kMostWarps + 4) * kWarpSize;
  static constexpr int kProducerRegisters = kMostWarps == 16 ? 32 : 56;
  static constexpr int kRegisters = kMostWarps == 16 ? 112 : kMostWarps == 12 ? 152 : 224;

  __device__ __forceinline__ WgmmaSums(const Problem& problem, WarpPlace warp)
      : format_(problem.args.b.format),
        weights_(problem.plan.input_bytes() +
                 (warp.row * problem.plan.depth_warps + warp.depth) * format_.tile_bytes),
        input_(warp.depth * kInputRowsPerTile * kHalfBytes) {}

  // Adds this warpgroup's tiles of a stage. Each block is decoded while the one before it is
  // multiplied, and the other warpgroups cover the first.
  template <typename Decoder>
  __device__ __forceinline__ void Add(const char* stage) {
    Decoder decoder(stage + weights_, format_);
    const uint64_t input = WgmmaDescriptor(Uniform(SharedAddress(stage) + input_));
    PinRegisters(of[0]);
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      Fragments weights;
      decoder.Decode(block, weights);
      // Or the compiler moves the decoding past the fence.
#pragma unroll
      for (int i = 0; i < 8; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
      WgmmaFence();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int bytes = block / 2 * kHalfBytes + (block % 2 * 2 + i) * kWgmmaDepthBytes;
        Wgmma<T>(of[0], weights[i], AdvanceDescriptor(input, bytes), /*accumulate=*/true);
      }
      WgmmaCommit();
      if (block + 1 < kTileBlocks) WgmmaWait<1>();
    }
    WgmmaWait<0>();
    PinRegisters(of[0]);
  }

  float of[1][kTokens / 2] = {};

 private:
  static constexpr int kHalfBytes = kTokens * kInputRowBytes;  // The input of half a tile.

  const PackedFormat& format_;
  int weights_;  // Offsets within a stage.
  int input_;
};

}  // namespace infini::ops::gpu::packed
