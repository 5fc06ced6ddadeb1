#pragma once

// Instructions of sm_80 and later, one to a function. Shared memory is named by 32-bit addresses.

#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"

namespace infini::ops::gpu {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 aligned bytes from global to shared memory.
__device__ __forceinline__ void CpAsync16(uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

// As above when `valid`; otherwise writes zeros and reads nothing.
__device__ __forceinline__ void CpAsync16(uint32_t shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The same for 8 aligned bytes.
__device__ __forceinline__ void CpAsync8(uint32_t shared, const void* global, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared), "l"(global),
               "r"(valid ? 8 : 0)
               : "memory");
}

// The same for 4 aligned bytes.
__device__ __forceinline__ void CpAsync4(uint32_t shared, const void* global, bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared), "l"(global),
               "r"(valid ? 4 : 0)
               : "memory");
}

__device__ __forceinline__ void CpAsyncCommit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `kPending` of this thread's committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void CpAsyncWait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane `8 * m + r` names row `r` of matrix `m`;
// lane `l` receives row `l / 4`, columns `2 * (l % 4)` and the next, of each.
__device__ __forceinline__ void LdMatrix(uint32_t (&matrices)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

// As `LdMatrix`, with each matrix transposed.
__device__ __forceinline__ void LdMatrixTrans(uint32_t (&matrices)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

// `d[16 x 8] += a[16 x 16] * b[16 x 8]`. With `g = lane / 4` and `c = 2 * (lane % 4)`, a lane has
//   `a`: the pairs at (g, c), (g + 8, c), (g, c + 8), (g + 8, c + 8);
//   `b0`, `b1`: column `g`, rows `c, c + 1` and `c + 8, c + 9`;
//   `d`: (g, c), (g, c + 1), (g + 8, c), (g + 8, c + 1).
template <typename T>
__device__ __forceinline__ void Mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define INFINI_OPS_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    INFINI_OPS_MMA("f16");
  } else {
    static_assert(std::is_same_v<T, BFloat16>);
    INFINI_OPS_MMA("bf16");
  }
#undef INFINI_OPS_MMA
}

}  // namespace infini::ops::gpu
