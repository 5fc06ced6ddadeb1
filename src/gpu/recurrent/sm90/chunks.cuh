#pragma once

// The delta rule for long sequences, as products over chunks of 64 tokens. Within a chunk, let `G`
// be the running sum of `g`, and `D[i, j] = exp(G[i] - G[j])` for `j <= i`, else 0. With normalized
// `Q` and `K`, and `M` the state before the chunk:
//
//   solve  = inverse(I + strictly_lower(beta * (K @ K.T) * D)) @ diag(beta)
//   scores = scale * (Q @ K.T) * D
//
//   U   = solve @ (V - exp(G) * K @ M.T)           the tokens' updates
//   out = scale * exp(G) * Q @ M.T + scores @ U
//   M   = exp(G[-1]) * M + (exp(G[-1] - G) * U).T @ K
//
// The first two do not depend on the state, so `prepare.cuh` makes them for all chunks at once.
// `carry.cuh` then takes each state through its chunks.

#include <cstdint>

#include "gpu/base/items.cuh"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/base/sm90/wgmma.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/recurrent/segments.cuh"
#include "primitives/recurrent/delta_rule.h"

namespace infini::ops::gpu::chunked {

inline constexpr int kChunkTokens = 64;
inline constexpr int kKeyDim = 128;      // Smaller heads are padded with zeros.
inline constexpr int kLeastTokens = 32;  // Shorter sequences go token by token.
using Chunks = Segments<kChunkTokens, kLeastTokens>;

// The elements in 16 bytes, which a swizzle keeps together, and in one step of a product's depth.
inline constexpr int kPieceSize = 8, kStepSize = 16;
inline constexpr int kChunkSteps = kChunkTokens / kStepSize, kKeySteps = kKeyDim / kStepSize;

// A row is a token.
template <typename T>
using KeyTile = SwizzledTile<T, kChunkTokens, kKeyDim>;
template <typename T>
using SquareTile = SwizzledTile<T, kChunkTokens, kChunkTokens>;

template <typename Tile>
__device__ __forceinline__ auto& PieceOf(Tile& tile, unsigned row, unsigned piece) {
  return tile.rows[piece / 8][row][(piece ^ row) % 8];
}

// Of step `step` of a product that sums along the tile's rows.
template <typename Tile>
__device__ __forceinline__ uint64_t DescriptorOf(const Tile& tile, int step) {
  return AdvanceDescriptor(WgmmaDescriptor(SharedAddress(&tile)),
                           Tile::ColumnOffset(step * kStepSize));
}

// Rounds the 16 columns of step `step` of a warp's accumulators, into the left operand of a
// product.
template <typename T, int kCount>
__device__ __forceinline__ void PackStep(const float (&sums)[kCount], int step,
                                         uint32_t (&fragment)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    fragment[i] = PackPair<T>(sums[8 * step + 2 * i], sums[8 * step + 2 * i + 1]);
  }
}

// One value head's chunk, as it lies in scratch memory and then in shared memory. Past the end of
// a sequence `K`, `beta` and `g` are zeros, so those tokens change nothing.
template <typename T>
struct HeadChunk {
  SquareTile<T> solve, scores;
  float from_start[kChunkTokens];  // exp(G)
  float on_query[kChunkTokens];    // That, times the scale and the factor that normalizes `q`.
  float to_end[kChunkTokens];      // exp(G[-1] - G)
};

template <typename T>
struct Prepared {
  KeyTile<T>* keys;     // `[slots, Hk]`, normalized.
  HeadChunk<T>* heads;  // `[slots, Hv]`
};

}  // namespace infini::ops::gpu::chunked
