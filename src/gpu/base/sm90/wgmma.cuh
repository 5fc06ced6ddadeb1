#pragma once

// The warpgroup product `d[64 x N] (+)= a[64 x K] * b[K x N]`, for N = 8 and multiples of 16. K is
// 32 bytes: 16 of fp16 or bf16, or 32 of fp8 or int8. `sm80/accumulator.cuh` has the layout of `d`.

#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"

namespace infini::ops::gpu {

inline constexpr int kWgmmaDepthBytes = 32;

// The accumulators of factors of type `T`.
template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;

// Describes rows of 128 bytes with TMA's 128-byte swizzle, in a box aligned to 1024 bytes.
// Where the sum runs along the rows, a step of K adds 32 bytes to `shared`. Where it runs across
// them (`kTransposeB`), a step adds 16 rows, and `box_bytes` leads to the next 64 columns.
__device__ __forceinline__ uint64_t WgmmaDescriptor(uint32_t shared, uint32_t box_bytes = 16) {
  constexpr uint64_t kEightRowsBytes = 1024;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t low = (shared & 0x3ffff) >> 4 | (box_bytes >> 4) << 16;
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

template <int kCount>
__device__ __forceinline__ void PinRegisters(int32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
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
// width's list of accumulators extends the one before. `c` is their constraint.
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

#define INFINI_OPS_FOUR(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define INFINI_OPS_VALUES_8(c) INFINI_OPS_FOUR(c, 0)
#define INFINI_OPS_VALUES_16(c) INFINI_OPS_VALUES_8(c), INFINI_OPS_FOUR(c, 4)
#define INFINI_OPS_VALUES_32(c) INFINI_OPS_VALUES_16(c), INFINI_OPS_FOUR(c, 8), INFINI_OPS_FOUR(c, 12)
#define INFINI_OPS_VALUES_48(c) INFINI_OPS_VALUES_32(c), INFINI_OPS_FOUR(c, 16), INFINI_OPS_FOUR(c, 20)
#define INFINI_OPS_VALUES_64(c) INFINI_OPS_VALUES_48(c), INFINI_OPS_FOUR(c, 24), INFINI_OPS_FOUR(c, 28)
#define INFINI_OPS_VALUES_80(c) INFINI_OPS_VALUES_64(c), INFINI_OPS_FOUR(c, 32), INFINI_OPS_FOUR(c, 36)
#define INFINI_OPS_VALUES_96(c) INFINI_OPS_VALUES_80(c), INFINI_OPS_FOUR(c, 40), INFINI_OPS_FOUR(c, 44)
#define INFINI_OPS_VALUES_112(c) INFINI_OPS_VALUES_96(c), INFINI_OPS_FOUR(c, 48), INFINI_OPS_FOUR(c, 52)
#define INFINI_OPS_VALUES_128(c) INFINI_OPS_VALUES_112(c), INFINI_OPS_FOUR(c, 56), INFINI_OPS_FOUR(c, 60)
#define INFINI_OPS_VALUES_144(c) INFINI_OPS_VALUES_128(c), INFINI_OPS_FOUR(c, 64), INFINI_OPS_FOUR(c, 68)
#define INFINI_OPS_VALUES_160(c) INFINI_OPS_VALUES_144(c), INFINI_OPS_FOUR(c, 72), INFINI_OPS_FOUR(c, 76)
#define INFINI_OPS_VALUES_176(c) INFINI_OPS_VALUES_160(c), INFINI_OPS_FOUR(c, 80), INFINI_OPS_FOUR(c, 84)
#define INFINI_OPS_VALUES_192(c) INFINI_OPS_VALUES_176(c), INFINI_OPS_FOUR(c, 88), INFINI_OPS_FOUR(c, 92)
#define INFINI_OPS_VALUES_208(c) INFINI_OPS_VALUES_192(c), INFINI_OPS_FOUR(c, 96), INFINI_OPS_FOUR(c, 100)
#define INFINI_OPS_VALUES_224(c) INFINI_OPS_VALUES_208(c), INFINI_OPS_FOUR(c, 104), INFINI_OPS_FOUR(c, 108)
#define INFINI_OPS_VALUES_240(c) INFINI_OPS_VALUES_224(c), INFINI_OPS_FOUR(c, 112), INFINI_OPS_FOUR(c, 116)
#define INFINI_OPS_VALUES_256(c) INFINI_OPS_VALUES_240(c), INFINI_OPS_FOUR(c, 120), INFINI_OPS_FOUR(c, 124)

#define INFINI_OPS_WGMMA_ASM(n, types, c, a, options)                                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %6, 0;\n"                                        \
               "wgmma.mma_async.sync.aligned.m64n" #n types                                     \
               " {" INFINI_OPS_NAMES_##n "}, " a ", %5, p" options "; }"                        \
               : "+l"(x.a_descriptor), "+r"(x.a_fragment[0]), "+r"(x.a_fragment[1]),            \
                 "+r"(x.a_fragment[2]), "+r"(x.a_fragment[3]), "+l"(x.b_descriptor),            \
                 "+r"(x.accumulate), INFINI_OPS_VALUES_##n(c)                                   \
               : "n"(kTransposeB ? 1 : 0))

// The options after the predicate are the signs of `a` and `b`, and then which are transposed.
#define INFINI_OPS_WGMMA(n, types, c, fragment_options, descriptor_options)                     \
  if constexpr (kFragment) {                                                                    \
    INFINI_OPS_WGMMA_ASM(n, types, c, "{%1, %2, %3, %4}", fragment_options);                    \
  } else {                                                                                      \
    INFINI_OPS_WGMMA_ASM(n, types, c, "%0", descriptor_options);                                \
  }

#define INFINI_OPS_DEFINE_WGMMA(n, transpose)                                                   \
  template <typename T, bool kFragment, bool kTransposeB>                                       \
  __device__ __forceinline__ void Wgmma(SumOf<T> (&d)[(n) / 2], WgmmaOperands x) {              \
    static_assert(sizeof(T) == 2 || !kTransposeB);                                              \
    if constexpr (std::is_same_v<T, Half>) {                                                    \
      INFINI_OPS_WGMMA(n, "k16.f32.f16.f16", "+f", ", 1, 1, " transpose, ", 1, 1, 0, " transpose) \
    } else if constexpr (std::is_same_v<T, BFloat16>) {                                         \
      INFINI_OPS_WGMMA(n, "k16.f32.bf16.bf16", "+f", ", 1, 1, " transpose, ", 1, 1, 0, " transpose) \
    } else if constexpr (std::is_same_v<T, Float8E4M3>) {                                       \
      INFINI_OPS_WGMMA(n, "k32.f32.e4m3.e4m3", "+f", ", 1, 1", ", 1, 1")                        \
    } else {                                                                                    \
      static_assert(std::is_same_v<T, int8_t>);                                                 \
      INFINI_OPS_WGMMA(n, "k32.s32.s8.s8", "+r", "", "")                                        \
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
// rows with `kTransposeB`, which only 16-bit types have.
template <typename T, bool kTransposeB = false, int kCount>
__device__ __forceinline__ void Wgmma(SumOf<T> (&d)[kCount], uint64_t a, uint64_t b,
                                      bool accumulate) {
  detail::Wgmma<T, false, kTransposeB>(d, {a, {}, b, accumulate});
}

// `a` in registers, laid out as for `Mma`. They must stay unchanged until `WgmmaWait`.
template <typename T, bool kTransposeB = false, int kCount>
__device__ __forceinline__ void Wgmma(SumOf<T> (&d)[kCount], const uint32_t (&a)[4], uint64_t b,
                                      bool accumulate) {
  detail::Wgmma<T, true, kTransposeB>(d, {0, {a[0], a[1], a[2], a[3]}, b, accumulate});
}

}  // namespace infini::ops::gpu
