#pragma once

// A warp's part of the split product: 32 rows of weights by half of the tokens.

#include <type_traits>

#include "gpu/base/sm80/accumulator.cuh"
#include "gpu/product/sm80/split/stage.cuh"

namespace infini::ops::gpu::split_k {

template <typename T, int kTokens>
class WarpSums {
 public:
  // Each stage has sums of its own, so that the tensor cores truncate only short ones.
  __device__ __forceinline__ void Add(Stage<kTokens>& stage) {
    float of_stage[kCount] = {};
    if constexpr (std::is_same_v<T, float>) {
      MultiplyFloats(stage, of_stage);
    } else {
      MultiplyOnTensorCores(stage, of_stage);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums_[i] += of_stage[i];
  }

  // Calls `visit(token, row, sum)` for each of this thread's sums.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(TokenOf(i), RowOf(i), sums_[i]);
  }

 private:
  // A token tile is 8 tokens, and has four sums for each 16 rows.
  static constexpr int kTokenTiles = kTokens / 16;
  static constexpr int kCount = 8 * kTokenTiles;

  __device__ int RowOf(int i) const { return first_row_ + i / 4 % 2 * 16 + AccumulatorRow(i); }
  __device__ int TokenOf(int i) const {
    return first_token_ + i / 8 * 8 + AccumulatorColumn(i % 4);
  }

  __device__ __forceinline__ void MultiplyOnTensorCores(Stage<kTokens>& stage,
                                                        float (&sums)[kCount]) const {
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += 4) {
      uint32_t weights[2][2][4];  // By 16 rows and 16 terms.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first_row_ + i / 2 * 16 + lane_ % 16;
        LdMatrix(weights[i / 2][i % 2],
                 SharedAddress(&stage.weights.at(row, chunk + i % 2 * 2 + lane_ / 16)));
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        uint32_t x[4];
        const int token = first_token_ + 8 * tile + lane_ % 8;
        LdMatrix(x, SharedAddress(&stage.input.at(token, chunk + lane_ / 8)));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Mma<T>(sums + 8 * tile + i % 2 * 4, weights[i % 2][i / 2], x[i / 2 * 2],
                 x[i / 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void MultiplyFloats(Stage<kTokens>& stage,
                                                 float (&sums)[kCount]) const {
#pragma unroll 4  // On an H200, 2 and 8 are both slower at 64 rows, by 7% or more.
    for (int chunk = 0; chunk < kRowChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto w = BitCast<float4>(stage.weights.at(RowOf(i), chunk));
        const auto x = BitCast<float4>(stage.input.at(TokenOf(i), chunk));
        sums[i] = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sums[i]))));
      }
    }
  }

  const int lane_ = Lane();
  const int first_row_ = static_cast<int>(threadIdx.x / 32 % 4 * 32);
  const int first_token_ = static_cast<int>(threadIdx.x / 128 * (kTokens / 2));
  float sums_[kCount] = {};
};

}  // namespace infini::ops::gpu::split_k
