#pragma once

#include "runtime/nvidia.h"
#include "torch/cuda_like_c10.h"

namespace infini::ops {

template <>
struct C10<Device::Type::kNvidia> : CudaLikeC10<Runtime<Device::Type::kNvidia>::Stream> {};

}  // namespace infini::ops
