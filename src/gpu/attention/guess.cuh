#pragma once

#include <cstdint>

#include "gpu/base/device.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

// `Indices::At` before `WaitForPreviousKernel`: past the L1, where a stale copy would outlive the
// wait.
__device__ __forceinline__ int64_t Guess(const attention::Indices& indices, int64_t row,
                                         int64_t column = 0) {
  const int64_t offset = row * indices.row_stride + column * indices.column_stride;
  return indices.dtype == DataType::kInt64
             ? static_cast<const volatile int64_t*>(indices.data)[offset]
             : static_cast<const volatile int32_t*>(indices.data)[offset];
}

}  // namespace infini::ops::gpu
