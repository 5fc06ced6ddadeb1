#pragma once

// Products of fp32 numbers on tensor cores, which take only the top 11 bits of each (TF32). A
// number is split into two such parts, and three products of parts keep 22 bits of each term.

#include <cstdint>

#include "core/float_formats.h"

namespace infini::ops::gpu::float32 {

// A lane's share of an operand. An infinity, or a number that rounds to it, gives a NaN.
template <int kCount>
struct SplitFragment {
  SplitFragment() = default;

  __device__ __forceinline__ explicit SplitFragment(const float (&values)[kCount]) {
    constexpr uint32_t kDroppedBits = (1U << 13) - 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // Rounding, where dropping the bits would do, keeps the errors from all leaning one way.
      high[i] = (BitCast<uint32_t>(values[i]) + kDroppedBits / 2 + 1) & ~kDroppedBits;
      low[i] = BitCast<uint32_t>(values[i] - BitCast<float>(high[i]));
    }
  }

  uint32_t high[kCount];
  uint32_t low[kCount];
};

// With `g = lane / 4` and `t = lane % 4`: (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4) of 16 x 8,
using LeftFragment = SplitFragment<4>;
// and (t, g), (t + 4, g) of 8 x 8.
using RightFragment = SplitFragment<2>;

// A 16 x 8 product, laid out as `Mma`'s. Tensor cores cut their sums short instead of rounding
// them, so the small terms have sums of their own, and a caller adds up long sums itself.
class SplitSums {
 public:
  __device__ __forceinline__ void Add(const LeftFragment& a, const RightFragment& b) {
    MmaTf32(small_, a.low, b.high);
    MmaTf32(large_, a.high, b.high);
    MmaTf32(small_, a.high, b.low);
  }

  __device__ __forceinline__ float operator[](int i) const { return large_[i] + small_[i]; }

 private:
  __device__ __forceinline__ static void MmaTf32(float (&d)[4], const uint32_t (&a)[4],
                                                 const uint32_t (&b)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }

  float large_[4] = {};
  float small_[4] = {};
};

}  // namespace infini::ops::gpu::float32
