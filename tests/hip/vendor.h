#pragma once

// HIP as a vendor's runtime header.

#include <hip/hip_runtime.h>

#include "emulator/blas.h"  // Debian has no hipBLAS.

#define INFINI_OPS_RUNTIME_NAME(name) hip##name
#define cudaDeviceProp hipDeviceProp_t
#include "runtime/cuda_names.h"

// After the names.
#include "runtime/cuda_like.h"

// Before HIP 6.2 there are no masks: a warp's lanes always run together.
#if HIP_VERSION < 60200000
#define __shfl_sync(mask, ...) __shfl(__VA_ARGS__)
#define __shfl_xor_sync(mask, ...) __shfl_xor(__VA_ARGS__)
#define __shfl_up_sync(mask, ...) __shfl_up(__VA_ARGS__)
#define __syncwarp() __threadfence_block()
#endif

namespace infini::ops {

template <>
struct Runtime<Device::Type::kHygon> : CudaLikeRuntime {};

namespace gpu {

inline constexpr Device::Type kPlatform = Device::Type::kHygon;
inline constexpr int kWarpSize = INFINI_OPS_WARP_SIZE;
inline constexpr unsigned long long kAllLanes = ~0ULL;

using Blas = emulator::Blas;

}  // namespace gpu
}  // namespace infini::ops
