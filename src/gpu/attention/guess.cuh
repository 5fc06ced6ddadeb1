#pragma once

// What a kernel may do with indices while the previous kernel may still be writing them.

#include <cstdint>

#include "gpu/base/launch.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

__device__ __forceinline__ void PrefetchIndex(const attention::Indices& indices, int64_t row,
                                              int64_t column = 0) {
  const int64_t offset = row * indices.row_stride + column * indices.column_stride;
  Prefetch(static_cast<const char*>(indices.data) +
           offset * (indices.dtype == DataType::kInt64 ? 8 : 4));
}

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
