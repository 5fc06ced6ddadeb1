#pragma once

// Engines that were written beside InfiniRT name its tensor class. An alias would clash with the
// class itself, so there is none where InfiniRT's header can be found, or if the engine says so.
#if !__has_include(<infini/rt.h>) && !defined(INFINI_OPS_NO_TENSOR_VIEW)

#include "infini/ops/tensor.h"

namespace infini::rt {

using TensorView = ops::Tensor;

}  // namespace infini::rt

#endif
