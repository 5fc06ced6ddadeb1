#pragma once

// What the warps of the ragged streaming product share: its parameters and its ring.

#include <algorithm>
#include <cstdint>

#include "gpu/base/items.cuh"
#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/product/group_guard.cuh"
#include "gpu/product/sm90/streaming/ragged/slots.cuh"

namespace infini::ops::gpu::streaming::ragged {

// A strip is the 16 rows of weights that one warp multiplies. With a gate it is 8 of the gate's and
// then the matching 8 of the up's, so that a thread has both sums of an output.
inline constexpr int kStripRows = 16;
inline constexpr int kStripBytes = kStripRows * kSwizzleBytes;
inline constexpr int kWarpgroupStrips = 4;
inline constexpr int kTileStrips = 2 * kWarpgroupStrips;
inline constexpr int kConsumerThreads = 32 * kTileStrips;
inline constexpr int kThreads = kConsumerThreads + 2 * 32;

// A tile's tokens are padded to one of these widths of `wgmma`.
inline constexpr int kWidths = 5;
INFINI_OPS_HOST_DEVICE constexpr int TokensOfWidth(int width) {
  return width == 0 ? 8 : 16 * width;
}
INFINI_OPS_HOST_DEVICE constexpr int WidthFor(int tokens) {
  return tokens <= 8 ? 0 : CeilDiv(tokens, 16);
}
inline constexpr int kMaxTokens = TokensOfWidth(kWidths - 1);

inline constexpr int kMaxStages = 8;

struct Problem {
  // The row of weights that is row `row` of a strip.
  __device__ __forceinline__ int WeightRow(int strip, int row) const {
    return strip * strip_step + row / 8 * half_step + row % 8 * row_step;
  }

  // Only the device knows the size of a tile, so there is a box for each.
  CUtensorMap weights[kTileStrips];
  CUtensorMap input[kWidths];
  Product::Args args;
  GroupGuard guard;
  Slots slots;
  Divisor strips;  // Of each matrix.
  Divisor blocks;
  Divisor rows_per_input;  // Of `out`, for each of `a`.
  Divisor most_tokens;     // Of a tile.
  bool has_slots;
  bool is_settled;  // The kernel just before writes nothing but `a` and its scales.
  int runs;         // The slots, or the groups and perhaps the padding.
  int strip_step, half_step, row_step;
  int k_tiles;
  int widest;
  int stages;
  int stage_bytes;
  std::uint8_t stage_k_tiles[kWidths][kTileStrips];
};

// Those of one fp8 k-tile, whatever shape they came in.
struct alignas(kSwizzleAlignment) KTileScales {
  float rows[kTileStrips * kStripRows];
  float tokens[kMaxTokens];
};

// A k-tile in the ring is a tile's strips, its tokens, and for fp8 their scales. A stage holds as
// many as fit, so that a small tile has no fewer bytes in flight.
template <typename Input>
struct KTileLayout {
  static constexpr bool kHasScales = sizeof(Input) == 1;

  INFINI_OPS_HOST_DEVICE KTileLayout(int strips, int width)
      : input_offset(strips * kStripBytes),
        scales_offset(input_offset + TokensOfWidth(width) * kSwizzleBytes),
        bytes(scales_offset + (kHasScales ? static_cast<int>(sizeof(KTileScales)) : 0)) {}

  // `wgmma` reads all of a warpgroup's strips, and the surplus only reaches sums that nobody
  // stores.
  int CountIn(int stage_bytes) const {
    const int read_bytes = RoundUp(input_offset, kWarpgroupStrips * kStripBytes);
    return (stage_bytes - std::max(read_bytes - bytes, 0)) / bytes;
  }

  int input_offset;
  int scales_offset;
  int bytes;
};

using Barriers = RingBarriers<kMaxStages>;

__device__ __forceinline__ uint32_t RingAddress() {
  return RoundUp<uint32_t>(SharedAddress(DynamicSharedMemory<char>()), kSwizzleAlignment);
}

}  // namespace infini::ops::gpu::streaming::ragged
