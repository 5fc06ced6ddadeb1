#pragma once

// First, as the runtime header gives CUDA's names a meaning of its own.
#include "torch/cuda_like_c10.h"

#include "runtime/metax.h"

namespace infini::ops {

template <>
struct C10<Device::Type::kMetax> : CudaLikeC10<Runtime<Device::Type::kMetax>::Stream> {};

}  // namespace infini::ops
