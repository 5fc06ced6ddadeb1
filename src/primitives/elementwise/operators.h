#pragma once

// The features of the element-wise operators that have kernels of their own.

#include "core/features.h"
#include "infini/ops/add.h"
#include "infini/ops/cat.h"
#include "infini/ops/copy.h"
#include "infini/ops/embedding.h"
#include "primitives/indices.h"

namespace infini::ops {

inline Features FeaturesOf(const Add::Args& args) { return Features(args.out.dtype()); }

inline Features FeaturesOf(const Cat::Args& args) { return Features(args.out.dtype()); }

inline Features FeaturesOf(const Copy::Args& args) {
  return Features(args.src.dtype(), args.out.dtype());
}

inline Features FeaturesOf(const Embedding::Args& args) {
  return Features(args.weight.dtype(), args.indices.dtype());
}

}  // namespace infini::ops
