#pragma once

#include "core/features.h"

namespace infini::ops {

// The dtypes that `RequireIndices` lets through.
inline constexpr Features kIndexTypes(DataType::kInt32, DataType::kInt64);

}  // namespace infini::ops
