#pragma once

// Rings of stages in shared memory, which a producer fills through TMA and `wgmma` reads.

#include <cstdint>

#include "gpu/base/sm90/ptx.cuh"
#include "gpu/base/sm90/tensor_map.cuh"

namespace infini::ops::gpu {

inline constexpr int kWarpgroupThreads = 128;

// `kRows` rows of `kColumns` elements as TMA lays them out: boxes as wide as the swizzle, side by
// side.
template <typename T, int kRows, int kColumns>
struct alignas(kSwizzleAlignment) SwizzledTile {
  static_assert(kRows % 8 == 0 && kColumns % kSwizzleColumns<T> == 0);
  static constexpr int kBoxes = kColumns / kSwizzleColumns<T>;
  static constexpr int kBoxBytes = kRows * kSwizzleBytes;

  // The offset of `column` before the swizzle, which is what a `wgmma` descriptor takes.
  __device__ static constexpr int ColumnOffset(int column) {
    return column / kSwizzleColumns<T> * kBoxBytes +
           column % kSwizzleColumns<T> * static_cast<int>(sizeof(T));
  }

  uint4 rows[kBoxes][kRows][kSwizzleBytes / sizeof(uint4)];
};

// A stage of a ring, and the parity of the barriers' phase on this lap.
struct RingCursor {
  __device__ __forceinline__ void Advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  int stage = 0;
  uint32_t parity = 0;
};

template <int kStages>
struct RingBarriers {
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
};

}  // namespace infini::ops::gpu
