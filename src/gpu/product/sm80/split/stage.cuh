#pragma once

// One stage of the split product's ring, 128 bytes of each row, and the three ways to fill it.

#include <cstdint>

#include "gpu/base/sm80/ptx.cuh"
#include "primitives/product/formats/layouts.h"

namespace infini::ops::gpu::split_k {

inline constexpr int kThreads = 256;
inline constexpr int kTileRows = 128;
inline constexpr int kRowChunks = 8;  // Of 16 bytes.
inline constexpr int kStages = 4;

template <typename T>
inline constexpr int kChunkDepth = sizeof(uint4) / sizeof(T);
template <typename T>
inline constexpr int kStepDepth = kRowChunks* kChunkDepth<T>;

// Swizzled, so that one chunk of 8 rows covers all the banks.
template <int kRows>
struct Rows {
  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ row % kRowChunks]; }

  uint4 chunks[kRows][kRowChunks];
};

template <int kTokens>
struct Stage {
  Rows<kTileRows> weights;
  Rows<kTokens> input;
};

// What remains of a factor, from this block's first row and this step's first term.
template <typename T>
struct Source {
  __device__ __forceinline__ void Advance() {
    data += kStepDepth<T>;
    depth -= kStepDepth<T>;
  }

  const T* data;
  std::int64_t row_stride;
  std::int64_t rows;
  std::int64_t depth;
};

// What lies outside the factor becomes zeros.
template <typename T, int kRows>
__device__ __forceinline__ void StartCopy(Rows<kRows>& to, const Source<T>& from) {
  const int chunk = static_cast<int>(threadIdx.x % kRowChunks);
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / kRowChunks) {
    const int row = first + static_cast<int>(threadIdx.x / kRowChunks);
    if (row >= kRows) break;
    CpAsync16(SharedAddress(&to.at(row, chunk)),
              from.data + row * from.row_stride + chunk * kChunkDepth<T>,
              row < from.rows && chunk * kChunkDepth<T> < from.depth);
  }
}

// Inlined, its addresses would be kept in registers for the whole sum, and spill.
template <typename T, int kRows>
__device__ __noinline__ void CopyUnaligned(Rows<kRows>& to, const Source<T> from) {
  __builtin_assume(__isShared(&to));
  __builtin_assume(__isGlobal(from.data));
  constexpr int kPassRows = kThreads / kStepDepth<T>;
  const int term = static_cast<int>(threadIdx.x % kStepDepth<T>);
  const int first = static_cast<int>(threadIdx.x / kStepDepth<T>);
  const int rows = term < from.depth ? static_cast<int>(min(from.rows, std::int64_t{kRows})) : 0;
  const T* source = from.data + first * from.row_stride + term;
  T held[kRows / kPassRows] = {};
#pragma unroll
  for (int i = 0; i < kRows / kPassRows; ++i, source += kPassRows * from.row_stride) {
    if (first + i * kPassRows < rows) held[i] = *source;
  }
#pragma unroll
  for (int i = 0; i < kRows / kPassRows; ++i) {
    uint4& chunk = to.at(first + i * kPassRows, term / kChunkDepth<T>);
    reinterpret_cast<T*>(&chunk)[term % kChunkDepth<T>] = held[i];
  }
}

template <typename T, int kRows>
__device__ __forceinline__ void Copy(Rows<kRows>& to, const Source<T>& from, bool is_aligned) {
  if (is_aligned) return StartCopy(to, from);
  CopyUnaligned(to, from);
}

// Fills the stage with packed weights, rounded to `T`, from `first_row` and `first_term` on.
template <typename T>
__device__ __noinline__ void DecodePacked(Rows<kTileRows>& to, const PackedFormat& format,
                                          const void* matrix, std::int64_t first_row,
                                          std::int64_t first_term) {
  const int chunk = static_cast<int>(threadIdx.x % kRowChunks);
  const std::int64_t term = first_term + chunk * kChunkDepth<T>;
#pragma unroll 1
  for (int first = 0; first < kTileRows; first += kThreads / kRowChunks) {
    const int row = first + static_cast<int>(threadIdx.x / kRowChunks);
    float weights[kChunkDepth<T>] = {};
    if (first_row + row < format.n && term < format.k) {
      DecodeWeights(format, matrix, first_row + row, term, weights);
    }
    T rounded[kChunkDepth<T>];
#pragma unroll
    for (int i = 0; i < kChunkDepth<T>; ++i) rounded[i] = FromFloat<T>(weights[i]);
    to.at(row, chunk) = BitCast<uint4>(rounded);
  }
}

}  // namespace infini::ops::gpu::split_k
