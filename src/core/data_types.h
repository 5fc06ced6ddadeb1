#pragma once

#include "infini/ops/data_type.h"

namespace infini::ops {

constexpr bool IsSignedInteger(DataType dtype) { return dtype <= DataType::kInt64; }
constexpr bool IsInteger(DataType dtype) { return dtype <= DataType::kUInt64; }

constexpr bool IsComplex(DataType dtype) {
  return dtype == DataType::kComplex64 || dtype == DataType::kComplex128;
}

// Whether `DispatchFloat` takes it.
constexpr bool IsComputedInFloat(DataType dtype) {
  return dtype == DataType::kFloat16 || dtype == DataType::kBFloat16 || dtype == DataType::kFloat32;
}

}  // namespace infini::ops
