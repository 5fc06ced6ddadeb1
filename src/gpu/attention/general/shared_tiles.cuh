#pragma once

// The shape of a block of the general kernel, and its shared memory.

#include <cstdint>

#include "core/float_formats.h"
#include "gpu/attention/general/plan.cuh"
#include "gpu/attention/split.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::general {

inline constexpr int kSide = 16;
inline constexpr int kThreads = kSide * kSide;
inline constexpr int kThreadKeys = kTileKeys / kSide;
inline constexpr int kThreadQuads = kSliceDims / Quad::kSize / kSide;
inline constexpr int kStepDims = 32;  // Of Q and K, staged at a time.
inline constexpr int kStepKeys = 32;  // Of V, staged at a time.
inline constexpr int64_t kNoRow = INT64_MIN;

// A block of floats whose rows are one quad longer than needed, against bank conflicts.
template <int kRows, int kColumns>
struct Panel {
  __device__ float& at(int row, int column) {
    return quads[row][column / Quad::kSize].values[column % Quad::kSize];
  }

  // Widens columns `first` and up of the rows at `offsets`. What does not exist becomes zeros.
  template <typename T>
  __device__ void Fill(const attention::Operand& source, const int64_t* offsets, int first,
                       int end) {
    constexpr int kRowsPerPass = kThreads / kColumns;
    const int column = static_cast<int>(threadIdx.x) % kColumns;
    const int first_row = static_cast<int>(threadIdx.x) / kColumns;
    const int64_t column_offset = (first + column) * source.dim_stride;
    T loaded[kRows / kRowsPerPass] = {};
#pragma unroll
    for (int i = 0; i < kRows / kRowsPerPass; ++i) {
      const int64_t offset = offsets[first_row + i * kRowsPerPass];
      if (offset != kNoRow && first + column < end) {
        loaded[i] = static_cast<const T*>(source.data)[offset + column_offset];
      }
    }
#pragma unroll
    for (int i = 0; i < kRows / kRowsPerPass; ++i) {
      at(first_row + i * kRowsPerPass, column) = ToFloat(loaded[i]);
    }
  }

  __device__ void Fill(const attention::Operand& source, DataType dtype, const int64_t* offsets,
                       int first, int end) {
    if (dtype == DataType::kFloat32) return Fill<float>(source, offsets, first, end);
    if (dtype == DataType::kBFloat16) return Fill<BFloat16>(source, offsets, first, end);
    if (dtype == DataType::kFloat16) return Fill<Half>(source, offsets, first, end);
    if (dtype == DataType::kFloat8E4M3) return Fill<Float8E4M3>(source, offsets, first, end);
    if (dtype == DataType::kFloat8E5M2) Fill<Float8E5M2>(source, offsets, first, end);
  }

  Quad quads[kRows][kColumns / Quad::kSize + 1];
};

template <int kRows>
struct SharedTiles {
  struct ScoreOperands {
    Panel<kRows, kStepDims> q;
    Panel<kTileKeys, kStepDims> k;
  };

  union {
    ScoreOperands operands;
    Panel<kStepKeys, kSliceDims> v;
  };
  Panel<kRows, kTileKeys> p;  // A hidden key has -0, which tells it from one that underflowed.
  int64_t q_offsets[kRows];
  int64_t k_offsets[kTileKeys];
  int64_t v_offsets[kTileKeys];
  int has_bad_page;
};

}  // namespace infini::ops::gpu::general
