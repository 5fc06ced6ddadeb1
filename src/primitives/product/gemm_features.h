#pragma once

#include "core/features.h"
#include "infini/ops/gemm.h"

namespace infini::ops {

inline Features FeaturesOf(const Gemm::Args& args) { return Features(args.a.dtype()); }

}  // namespace infini::ops
