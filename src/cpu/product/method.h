// A method is one way to compute a tile of a matrix product. It leaves raw 32-bit sums in scratch
// memory, and knows nothing of threads, groups, scales or the output's dtype.

#pragma once

#include <cstdint>

#include "cpu/base/simd.h"
#include "cpu/product/tiling.h"
#include "primitives/product/factor.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

inline constexpr int64_t kNoLimit = int64_t{1} << 40;

struct LineSource;

// Some rows of `a`, or some columns of `b`: `count` lines that each run along the depth `k`.
struct Factor {
  const void* data;
  int64_t count;
  int64_t line_stride;
  int64_t depth_stride;
  // An encoded factor has no `data` and no strides. It is this part of `encoded`, which only the
  // blocked method on fp32 words and those of `packed/` can read.
  const LineSource* encoded = nullptr;
  int64_t first_line = 0;
  int64_t first_depth = 0;

  template <typename T>
  const T* At(int64_t line, int64_t depth) const {
    return static_cast<const T*>(data) + line * line_stride + depth * depth_stride;
  }
};

// The lines of one group of a factor, from `first` on.
struct LineSource {
  FactorLines lines;
  int64_t group;
  int64_t first;

  // The first `count` of them. It may point back to this object.
  Factor Take(int64_t count) const {
    if (lines.factor.IsEncoded()) return {nullptr, count, 0, 0, this};
    const auto element_size = static_cast<int64_t>(kDataTypeToSize.at(lines.factor.dtype));
    return {
        static_cast<const char*>(lines.factor.data) + lines.Offset(group, first, 0) * element_size,
        count, lines.line_stride, lines.depth_stride};
  }

  Vector Decode(int64_t line, int64_t depth) const {
    float values[kLanes];
    lines.Decode(group, first + line, depth, values);
    return Load(values);
  }
};

struct Method {
  // Sets `sums[i * stride + j]` to line `i` of `x` times line `j` of `y`. `depth` is positive. It
  // may also write the padding up to the steps of `limits`.
  void (*multiply)(const Factor& x, const Factor& y, int64_t depth, float* sums, int64_t stride);
  // `x` is `b` and `y` is `a`, so that the sums come out transposed.
  bool swapped;
  TileLimits limits;
};

INFINI_OPS_SIMD_INLINE int64_t Lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// How many of the `remaining` elements a step of `size` takes.
INFINI_OPS_SIMD_INLINE int Taken(int64_t remaining, int size) {
  return remaining < 0 ? 0 : static_cast<int>(Lesser(remaining, size));
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
