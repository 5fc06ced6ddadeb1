#pragma once

// A warp's share of filling the ring with `cp.async`: its own tiles of weights, and some rows of
// the input that belongs to them.

#include <cstdint>

#include "gpu/base/sm80/ptx.cuh"
#include "gpu/product/sm80/packed/mma_sums.cuh"
#include "gpu/product/sm80/packed/work.cuh"

namespace infini::ops::gpu::packed {

class Loader {
 public:
  __device__ __forceinline__ Loader(const Problem& problem, const Work& work, const Part& part,
                                    WarpPlace warp)
      : problem_(problem),
        work_(work),
        tile_bytes_(problem.args.b.format.tile_bytes),
        step_bytes_(problem.plan.depth_warps * tile_bytes_),
        tiles_left_(part.tiles - warp.depth) {
    const Plan& plan = problem.plan;
    const int tile = part.first_tile + warp.depth;
#pragma unroll
    for (int i = 0; i < kMmaStrips; ++i) {
      weights_[i] = work.Strip(warp.row * kMmaStrips + i) + std::int64_t{tile} * tile_bytes_ +
                    Lane() * kVectorBytes;
    }
    shared_weights_ = plan.input_bytes() + warp.row * kMmaStrips * step_bytes_ +
                      warp.depth * tile_bytes_ + Lane() * kVectorBytes;

    // Half a warp copies a token's 128 columns.
    first_token_ = 2 * warp.row + Lane() / 16;
    column_ = tile * kTileColumns + Lane() % 16 * kVectorSize<Half>;
    input_ = problem.args.a.At<const Half>(0, work.tokens.first_row + first_token_, 0);
    input_row_ = (kInputRowsPerTile * warp.depth + Lane() / 8 % 2) * plan.input_tokens;
  }

  // Keeps memory busy while the previous kernel ends.
  __device__ __forceinline__ void PrefetchFirstSteps() const {
    constexpr int kLineBytes = 128;
    const Plan& plan = problem_.plan;
    if (threadIdx.x < kWarpSize) work_.PrefetchEpilogue();
    if (Lane() * kLineBytes >= tile_bytes_) return;
#pragma unroll 1
    for (int step = 0; step < plan.prefetched_steps && step * plan.depth_warps < tiles_left_;
         ++step) {
#pragma unroll
      for (const char* tile : weights_) {
        Prefetch(tile + step * step_bytes_ + Lane() * (kLineBytes - kVectorBytes));
      }
    }
  }

  // A tile has `kCodeBytes` of codes, and at most 256 bytes of scales.
  template <int kCodeBytes>
  __device__ __forceinline__ void StartNextStep(uint32_t stage) {
    if (tiles_left_ <= 0) return;
    const Plan& plan = problem_.plan;
    constexpr int kWarpBytes = kWarpSize * kVectorBytes;
#pragma unroll
    for (int i = 0; i < kMmaStrips; ++i) {
      const uint32_t shared = stage + shared_weights_ + i * step_bytes_;
#pragma unroll
      for (int at = 0; at <= kCodeBytes; at += kWarpBytes) {
        if (at + kWarpBytes <= kCodeBytes || at + Lane() * kVectorBytes < tile_bytes_) {
          CpAsync16(shared + at, weights_[i] + at);
        }
      }
      weights_[i] += step_bytes_;
    }

    // What lies past the last column must be zeros. Tokens past the last only make unused sums.
    const bool is_inside = column_ < problem_.args.k;
    const Half* input = input_ + (is_inside ? column_ : 0);
    const int token_step = 2 * plan.row_warps.value, tokens = static_cast<int>(work_.tokens.rows);
#pragma unroll 1
    for (int token = first_token_; token < tokens; token += token_step) {
      CpAsync16(stage + InputOffset(input_row_ + token, Lane() % 8), input, is_inside);
      input += token_step * problem_.args.a.row_stride;
    }
    column_ += plan.depth_warps * kTileColumns;
    tiles_left_ -= plan.depth_warps;
  }

 private:
  const Problem& problem_;
  const Work& work_;
  int tile_bytes_;
  int step_bytes_;  // Of one strip.
  int tiles_left_;
  const char* weights_[kMmaStrips];
  int shared_weights_;
  const Half* input_;
  int first_token_;
  int column_;
  int input_row_;
};

}  // namespace infini::ops::gpu::packed
