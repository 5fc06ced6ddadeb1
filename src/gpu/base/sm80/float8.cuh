#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"
#include "gpu/base/vector.cuh"

namespace infini::ops::gpu {

// Two fp8 numbers, in the low bits of `bits`, as a pair of the 16-bit `T`. It is exact.
template <typename T>
__device__ __forceinline__ uint32_t WidenFloat8Pair(uint32_t bits, DataType format) {
  const auto pair = static_cast<__nv_fp8x2_storage_t>(bits);
  const uint32_t halves = format == DataType::kFloat8E4M3
                              ? BitCast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3))
                              : __byte_perm(bits, 0, 0x1404);
  if constexpr (std::is_same_v<T, Half>) return halves;
  return PackPair<T>(ToFloat(Half{static_cast<uint16_t>(halves)}),
                     ToFloat(Half{static_cast<uint16_t>(halves >> 16)}));
}

}  // namespace infini::ops::gpu
