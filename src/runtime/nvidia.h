#pragma once

#include <cuda_runtime.h>

#include "runtime/cuda_like.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kNvidia> : CudaLikeRuntime {};

namespace gpu {

inline constexpr Device::Type kPlatform = Device::Type::kNvidia;
inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

}  // namespace gpu
}  // namespace infini::ops
