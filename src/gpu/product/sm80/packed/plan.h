#pragma once

// How the packed products divide their work.
//
// A block multiplies a panel, which is some strips of weights, by some tokens, over all of the sum
// or a part of it. It goes by steps, each of which fills one stage of a ring in shared memory with
// `depth_warps` tiles of each strip and the input that belongs to them. Its warps are a grid: a row
// of it has strips of its own, and a column has one tile of each step.

#include "core/context.h"
#include "core/strided.h"
#include "gpu/base/device.h"
#include "primitives/product/formats/tile.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu::packed {

// The input lies in shared memory as rows of 64 columns, under TMA's 128-byte swizzle.
inline constexpr int kInputRowBytes = 128;
inline constexpr int kInputRowsPerTile = 2;
inline constexpr int kStageAlignment = 8 * kInputRowBytes;

inline constexpr int kLeastStages = 3;  // That there must be room for. Ampere uses just these.
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxStrips = 16;

// The most tokens of a block on Ampere, and on Hopper with `mma.sync` and with `wgmma`.
inline constexpr int kMostAmpereTokens = 64;
inline constexpr int kMostMmaTokens = 16;
// CUDA 12.4's assembler never finishes the wider kernels.
inline constexpr int kMostWgmmaTokens = CUDART_VERSION >= 12060 ? 256 : 64;

// A warp has one strip with `wgmma`, and this many with `mma.sync`. Three or four were no faster.
inline constexpr int kMmaStrips = 2;

// The warps of a block that multiply. More would leave each too few registers.
constexpr int MostWarps(bool uses_wgmma, int tokens) {
  if (uses_wgmma) return tokens == 256 ? 8 : tokens == 128 ? 12 : 16;
  return tokens == 64 ? 8 : 16;
}

// Whether half of a panel's strips are a gate's, and half the up's. An interleaved gate has both in
// each strip, so its panels are those of a plain product.
INFINI_OPS_HOST_DEVICE bool HasHalves(const Product::Args& args) {
  return args.epilogue.is_gated && !args.epilogue.gate.is_interleaved;
}

// The rows of weights that panels divide among themselves: all, or those of one half.
INFINI_OPS_HOST_DEVICE int DividedRows(const Product::Args& args) {
  return static_cast<int>(HasHalves(args) ? args.n / 2 : args.n);
}

// Divides a thread's or a warp's index in two instructions.
struct SmallDivisor {
  INFINI_OPS_HOST_DEVICE int Quotient(int index) const { return index * reciprocal >> kBits; }

  static constexpr int kBits = 18;  // Enough for 4096 threads and divisors up to 32.
  int value;
  int reciprocal = CeilDiv(1 << kBits, value);
};

struct Plan {
  INFINI_OPS_HOST_DEVICE int warps() const { return row_warps.value * depth_warps; }
  INFINI_OPS_HOST_DEVICE int input_bytes() const {
    return depth_warps * kInputRowsPerTile * input_tokens * kInputRowBytes;
  }
  // Floats between two tokens' sums in shared memory. The padding spreads them over the banks.
  INFINI_OPS_HOST_DEVICE int sum_stride() const { return strips * kTileRows + 4; }

  bool uses_wgmma;
  int tokens;        // Of a block: a power of two from 8 on.
  int input_tokens;  // Those that a stage has room for: `tokens`, or `m` if that is below 8.
  int strips;        // Of a panel, in both halves.
  SmallDivisor row_warps{1};
  SmallDivisor token_threads{1};  // Those that write one token's output.
  int depth_warps;

  int panels;
  int panel_strips;  // Those that it has of `DividedRows`. The first `larger_panels` have one more.
  int larger_panels;
  int token_tiles;  // With ragged groups, the most that there can be.
  int parts;        // The blocks that share a sum.
  int part_tiles;   // The last part may have fewer, but never none.
  int strip_tiles;
  int clusters;  // Those of `parts` blocks in the grid.

  int stages;
  int stage_bytes;  // The input, then the weights strip after strip.
  int shared_bytes;
  int pass_tokens;  // The tokens whose sums pass through shared memory at once.

  bool reads_weights_once;  // Or nearly so.
  int prefetched_steps;     // What goes to L2 while the previous kernel still runs.
  int closing_steps;        // The next kernel may move in when this many remain to be asked for.
};

// Whether the packed kernels can take this layout of `a`, `out`, the addend and the groups.
bool SuitsPackedProduct(const Product::Args& args);

Plan PlanFor(const Context& context, const Product::Args& args, Level level);

}  // namespace infini::ops::gpu::packed
