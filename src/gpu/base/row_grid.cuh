#pragma once

#include <algorithm>
#include <cstdint>

#include "gpu/base/items.cuh"
#include "gpu/base/reduce.cuh"

namespace infini::ops::gpu {

// Rows of at most two dimensions, such as the query heads in a QKV buffer. Fewer than 2^31.
template <int kTensors>
struct RowGrid {
  static constexpr int kMaxRank = 2;

  explicit RowGrid(const StridedSpace<kTensors>& rows)
      : count(rows.count), inner_size(rows.dimensions[0].size) {
    std::copy_n(rows.dimensions[0].strides, kTensors, inner_strides);
    std::copy_n(rows.outermost.strides, kTensors, outer_strides);
  }

  __device__ __forceinline__ Offsets<kTensors> operator[](std::uint32_t row) const {
    const std::uint32_t outer = inner_size.Quotient(row);
    const std::uint32_t inner = row - outer * static_cast<std::uint32_t>(inner_size.value());
    Offsets<kTensors> offsets;
#pragma unroll
    for (int t = 0; t < kTensors; ++t) {
      offsets.values[t] = outer * outer_strides[t] + inner * inner_strides[t];
    }
    return offsets;
  }

  std::uint32_t count;
  Divisor inner_size;
  std::int64_t inner_strides[kTensors], outer_strides[kTensors];
};

// The fewest threads that hold `vectors`, or else the most there can be: a power of two within a
// warp, or whole warps.
inline int ThreadsToHold(std::int64_t vectors, int held_vectors) {
  const auto wanted = CeilDiv<std::int64_t>(vectors, held_vectors);
  if (wanted > kMaxBlockThreads) return kMaxBlockThreads;
  if (wanted > kWarpSize) return RoundUp(static_cast<int>(wanted), kWarpSize);
  int size = 1;
  while (size < wanted) size *= 2;
  return size;
}

inline constexpr int kSharedBlockThreads = 256;  // The most in a block that several rows share.

// A block is `blockDim.y` rows of `blockDim.x` threads. Rows share a block, since starting one
// takes longer than a narrow row. Few rows spread out.
inline dim3 BlockForRows(const Context& context, std::int64_t rows, int threads_per_row) {
  const std::int64_t multiprocessors = FactsOf(context).multiprocessors;
  int sharing = CeilDiv(kWarpSize, threads_per_row);
  while (2 * sharing * threads_per_row <= kSharedBlockThreads && rows > sharing * multiprocessors) {
    sharing *= 2;
  }
  return dim3(threads_per_row, sharing);
}

}  // namespace infini::ops::gpu
