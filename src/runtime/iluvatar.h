#pragma once

// Iluvatar's CoreX, which has CUDA's names.

#include <cuda_runtime.h>

#include "runtime/cublas.h"
#include "runtime/cuda_like.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kIluvatar> : CudaLikeRuntime {};

namespace gpu {

inline constexpr Device::Type kPlatform = Device::Type::kIluvatar;
inline constexpr int kWarpSize = INFINI_OPS_WARP_SIZE;
inline constexpr unsigned long long kAllLanes = ~0ULL;

using Blas = Cublas<CUDA_R_32F>;

}  // namespace gpu
}  // namespace infini::ops
