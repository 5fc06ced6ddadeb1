#pragma once

// Rings of buffers in shared memory, which TMA fills and `wgmma` reads.

#include <cstdint>

#include "gpu/base/sm90/ptx.cuh"
#include "gpu/base/sm90/tensor_map.cuh"

namespace infini::ops::gpu {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kSlabRowBytes = 2 * kSlabColumns;

// `kRows` rows of `kColumns` 16-bit elements as TMA lays them out: swizzled slabs, side by side.
template <int kRows, int kColumns>
struct alignas(1024) Slabs {
  static_assert(kRows % 8 == 0 && kColumns % kSlabColumns == 0);
  static constexpr int kCount = kColumns / kSlabColumns;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

  // The offset of `column` before the swizzle, which is what a `wgmma` descriptor takes.
  __device__ static constexpr int ColumnOffset(int column) {
    return column / kSlabColumns * kSlabBytes + column % kSlabColumns * 2;
  }

  uint4 rows[kCount][kRows][kSlabRowBytes / sizeof(uint4)];
};

// A place in a ring of buffers, and the parity of the lap.
template <int kSize>
struct RingPosition {
  __device__ __forceinline__ void Advance() {
    if (++slot == kSize) {
      slot = 0;
      parity ^= 1;
    }
  }

  int slot = 0;
  uint32_t parity = 0;
};

template <int kSize>
struct RingBarriers {
  Mbarrier full[kSize];
  Mbarrier empty[kSize];
};

}  // namespace infini::ops::gpu
