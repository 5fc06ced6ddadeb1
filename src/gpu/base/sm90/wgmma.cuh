#pragma once

// The warpgroup product `d[64 x N] (+)= a[64 x 16] * b[16 x N]`, for N = 8 and multiples of 16.
// Warp `w` of the four has rows `16 w` onwards, as N / 8 accumulators of `Mma` side by side.

#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"

namespace infini::ops::gpu {

// Describes rows of 128 bytes with TMA's 128-byte swizzle, in a slab aligned to 1024 bytes.
// Where the sum runs along the rows, a step of 16 adds 32 bytes to `shared`. Where it runs across
// them (`kTransposeB`), a step adds 16 rows, and `slab_bytes` leads to the next 64 columns.
__device__ __forceinline__ uint64_t WgmmaDescriptor(uint32_t shared, uint32_t slab_bytes = 16) {
  constexpr uint64_t kEightRowsBytes = 1024;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t low = (shared & 0x3ffff) >> 4 | (slab_bytes >> 4) << 16;
  return low | (kEightRowsBytes >> 4) << 32 | kSwizzle128 << 62;
}

// The descriptor of the matrix `bytes` further on.
__device__ __forceinline__ uint64_t AdvanceDescriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xffffffff00000000) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

// Orders earlier register accesses before the products that follow.
__device__ __forceinline__ void WgmmaFence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `kPending` committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of `values` across this point: goes before `WgmmaFence`
// and after `WgmmaWait`.
template <int kCount>
__device__ __forceinline__ void PinRegisters(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

namespace detail {

// The left operand is either a descriptor or a fragment.
struct WgmmaOperands {
  uint64_t a_descriptor;
  uint32_t a_fragment[4];
  uint64_t b_descriptor;
  uint32_t accumulate;
};

// Inline assembly takes no arrays. The other operands come first, as %0 to %6, so that each
// width's list of accumulators extends the one before.
// clang-format off
#define INFINI_OPS_NAMES_8 "%7, %8, %9, %10"
#define INFINI_OPS_NAMES_16 INFINI_OPS_NAMES_8 ", %11, %12, %13, %14"
#define INFINI_OPS_NAMES_32 INFINI_OPS_NAMES_16 ", %15, %16, %17, %18, %19, %20, %21, %22"
#define INFINI_OPS_NAMES_48 INFINI_OPS_NAMES_32 ", %23, %24, %25, %26, %27, %28, %29, %30"
#define INFINI_OPS_NAMES_64 INFINI_OPS_NAMES_48 ", %31, %32, %33, %34, %35, %36, %37, %38"
#define INFINI_OPS_NAMES_80 INFINI_OPS_NAMES_64 ", %39, %40, %41, %42, %43, %44, %45, %46"
#define INFINI_OPS_NAMES_96 INFINI_OPS_NAMES_80 ", %47, %48, %49, %50, %51, %52, %53, %54"
#define INFINI_OPS_NAMES_112 INFINI_OPS_NAMES_96 ", %55, %56, %57, %58, %59, %60, %61, %62"
#define INFINI_OPS_NAMES_128 INFINI_OPS_NAMES_112 ", %63, %64, %65, %66, %67, %68, %69, %70"
#define INFINI_OPS_NAMES_144 INFINI_OPS_NAMES_128 ", %71, %72, %73, %74, %75, %76, %77, %78"
#define INFINI_OPS_NAMES_160 INFINI_OPS_NAMES_144 ", %79, %80, %81, %82, %83, %84, %85, %86"
#define INFINI_OPS_NAMES_176 INFINI_OPS_NAMES_160 ", %87, %88, %89, %90, %91, %92, %93, %94"
#define INFINI_OPS_NAMES_192 INFINI_OPS_NAMES_176 ", %95, %96, %97, %98, %99, %100, %101, %102"
#define INFINI_OPS_NAMES_208 INFINI_OPS_NAMES_192 ", %103, %104, %105, %106, %107, %108, %109, %110"
#define INFINI_OPS_NAMES_224 INFINI_OPS_NAMES_208 ", %111, %112, %113, %114, %115, %116, %117, %118"
#define INFINI_OPS_NAMES_240 INFINI_OPS_NAMES_224 ", %119, %120, %121, %122, %123, %124, %125, %126"
#define INFINI_OPS_NAMES_256 INFINI_OPS_NAMES_240 ", %127, %128, %129, %130, %131, %132, %133, %134"

#define INFINI_OPS_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define INFINI_OPS_VALUES_8 INFINI_OPS_FOUR(0)
#define INFINI_OPS_VALUES_16 INFINI_OPS_VALUES_8, INFINI_OPS_FOUR(4)
#define INFINI_OPS_VALUES_32 INFINI_OPS_VALUES_16, INFINI_OPS_FOUR(8), INFINI_OPS_FOUR(12)
#define INFINI_OPS_VALUES_48 INFINI_OPS_VALUES_32, INFINI_OPS_FOUR(16), INFINI_OPS_FOUR(20)
#define INFINI_OPS_VALUES_64 INFINI_OPS_VALUES_48, INFINI_OPS_FOUR(24), INFINI_OPS_FOUR(28)
#define INFINI_OPS_VALUES_80 INFINI_OPS_VALUES_64, INFINI_OPS_FOUR(32), INFINI_OPS_FOUR(36)
#define INFINI_OPS_VALUES_96 INFINI_OPS_VALUES_80, INFINI_OPS_FOUR(40), INFINI_OPS_FOUR(44)
#define INFINI_OPS_VALUES_112 INFINI_OPS_VALUES_96, INFINI_OPS_FOUR(48), INFINI_OPS_FOUR(52)
#define INFINI_OPS_VALUES_128 INFINI_OPS_VALUES_112, INFINI_OPS_FOUR(56), INFINI_OPS_FOUR(60)
#define INFINI_OPS_VALUES_144 INFINI_OPS_VALUES_128, INFINI_OPS_FOUR(64), INFINI_OPS_FOUR(68)
#define INFINI_OPS_VALUES_160 INFINI_OPS_VALUES_144, INFINI_OPS_FOUR(72), INFINI_OPS_FOUR(76)
#define INFINI_OPS_VALUES_176 INFINI_OPS_VALUES_160, INFINI_OPS_FOUR(80), INFINI_OPS_FOUR(84)
#define INFINI_OPS_VALUES_192 INFINI_OPS_VALUES_176, INFINI_OPS_FOUR(88), INFINI_OPS_FOUR(92)
#define INFINI_OPS_VALUES_208 INFINI_OPS_VALUES_192, INFINI_OPS_FOUR(96), INFINI_OPS_FOUR(100)
#define INFINI_OPS_VALUES_224 INFINI_OPS_VALUES_208, INFINI_OPS_FOUR(104), INFINI_OPS_FOUR(108)
#define INFINI_OPS_VALUES_240 INFINI_OPS_VALUES_224, INFINI_OPS_FOUR(112), INFINI_OPS_FOUR(116)
#define INFINI_OPS_VALUES_256 INFINI_OPS_VALUES_240, INFINI_OPS_FOUR(120), INFINI_OPS_FOUR(124)

#define INFINI_OPS_WGMMA(n, type, a, transposes)                                                \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %6, 0;\n"                                        \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                  \
               " {" INFINI_OPS_NAMES_##n "}, " a ", %5, p, 1, 1, " transposes "; }"             \
               : "+l"(x.a_descriptor), "+r"(x.a_fragment[0]), "+r"(x.a_fragment[1]),            \
                 "+r"(x.a_fragment[2]), "+r"(x.a_fragment[3]), "+l"(x.b_descriptor),            \
                 "+r"(x.accumulate), INFINI_OPS_VALUES_##n                                      \
               : "n"(kTransposeB ? 1 : 0))

#define INFINI_OPS_DEFINE_WGMMA(n, transpose_b)                                                 \
  template <typename T, bool kFragment, bool kTransposeB>                                       \
  __device__ __forceinline__ void Wgmma(float (&d)[(n) / 2], WgmmaOperands x) {                 \
    constexpr bool kHalf = std::is_same_v<T, Half>;                                             \
    static_assert(kHalf || std::is_same_v<T, BFloat16>);                                        \
    if constexpr (kHalf && kFragment) {                                                         \
      INFINI_OPS_WGMMA(n, "f16", "{%1, %2, %3, %4}", transpose_b);                              \
    } else if constexpr (kHalf) {                                                               \
      INFINI_OPS_WGMMA(n, "f16", "%0", "0, " transpose_b);                                      \
    } else if constexpr (kFragment) {                                                           \
      INFINI_OPS_WGMMA(n, "bf16", "{%1, %2, %3, %4}", transpose_b);                             \
    } else {                                                                                    \
      INFINI_OPS_WGMMA(n, "bf16", "%0", "0, " transpose_b);                                     \
    }                                                                                           \
  }

INFINI_OPS_DEFINE_WGMMA(8, "%11")
INFINI_OPS_DEFINE_WGMMA(16, "%15")
INFINI_OPS_DEFINE_WGMMA(32, "%23")
INFINI_OPS_DEFINE_WGMMA(48, "%31")
INFINI_OPS_DEFINE_WGMMA(64, "%39")
INFINI_OPS_DEFINE_WGMMA(80, "%47")
INFINI_OPS_DEFINE_WGMMA(96, "%55")
INFINI_OPS_DEFINE_WGMMA(112, "%63")
INFINI_OPS_DEFINE_WGMMA(128, "%71")
INFINI_OPS_DEFINE_WGMMA(144, "%79")
INFINI_OPS_DEFINE_WGMMA(160, "%87")
INFINI_OPS_DEFINE_WGMMA(176, "%95")
INFINI_OPS_DEFINE_WGMMA(192, "%103")
INFINI_OPS_DEFINE_WGMMA(208, "%111")
INFINI_OPS_DEFINE_WGMMA(224, "%119")
INFINI_OPS_DEFINE_WGMMA(240, "%127")
INFINI_OPS_DEFINE_WGMMA(256, "%135")
// clang-format on

}  // namespace detail

// Both operands in shared memory. N is twice the length of `d`; `b` is stored as N rows, or as 16
// rows with `kTransposeB`.
template <typename T, bool kTransposeB = false, int kCount>
__device__ __forceinline__ void Wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  detail::Wgmma<T, false, kTransposeB>(d, {a, {}, b, accumulate});
}

// `a` in registers, laid out as for `Mma`. They must stay unchanged until `WgmmaWait`.
template <typename T, bool kTransposeB = false, int kCount>
__device__ __forceinline__ void Wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b,
                                      bool accumulate) {
  detail::Wgmma<T, true, kTransposeB>(d, {0, {a[0], a[1], a[2], a[3]}, b, accumulate});
}

}  // namespace infini::ops::gpu
