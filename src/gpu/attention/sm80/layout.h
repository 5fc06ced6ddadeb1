#pragma once

// What the tensor-core attention kernels ask of a call's tensors.

#include <cstdint>

#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

// Whether rows of `num_dims` elements are short enough, and made of whole, aligned runs of `bytes`.
inline bool HasRowsOf(std::size_t bytes, const attention::Operand& operand, DataType dtype,
                      int num_dims, int max_dims = 256) {
  const auto run_dims = static_cast<int64_t>(bytes / kDataTypeToSize.at(dtype));
  const int64_t steps =
      operand.entry_stride | operand.token_stride | operand.head_stride | num_dims;
  return operand.dim_stride == 1 && num_dims <= max_dims && steps % run_dims == 0 &&
         reinterpret_cast<uintptr_t>(operand.data) % bytes == 0;
}

}  // namespace infini::ops::gpu
