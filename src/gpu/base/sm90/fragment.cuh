#pragma once

// Fragments: 16 x 16 matrices of 16-bit elements in a warp's registers, laid out as for `Mma`.

#include <cstdint>

namespace infini::ops::gpu {

// The inverse of `LdMatrixTrans`.
__device__ __forceinline__ void StMatrixTrans(uint32_t row, const uint32_t (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// As `PinRegisters`.
__device__ __forceinline__ void PinFragment(uint32_t (&fragment)[4]) {
#pragma unroll
  for (uint32_t& pair : fragment) asm volatile("" : "+r"(pair)::"memory");
}

}  // namespace infini::ops::gpu
