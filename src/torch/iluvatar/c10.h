#pragma once

#include "runtime/iluvatar.h"
#include "torch/cuda_like_c10.h"

namespace infini::ops {

template <>
struct C10<Device::Type::kIluvatar> : CudaLikeC10<Runtime<Device::Type::kIluvatar>::Stream> {};

}  // namespace infini::ops
