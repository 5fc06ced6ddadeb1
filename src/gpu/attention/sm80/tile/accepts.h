#pragma once

#include "gpu/attention/sm80/layout.h"
#include "gpu/attention/sm80/tile/softmax.cuh"
#include "primitives/attention/attention.h"
#include "primitives/attention/score.h"

namespace infini::ops::gpu::prefill {

// Whether rows of `dim` elements can be moved 8 at a time.
inline bool HasChunkedRows(const attention::Operand& operand, DataType dtype, int dim) {
  return dim > 0 && HasRowsOf(8 * kDataTypeToSize.at(dtype), operand, dtype, dim);
}

// What both prefill kernels ask of a call.
inline bool Accepts(const Attention::Args& args) {
  const bool has_strided_mask = args.mask.data != nullptr && args.mask.dim_stride != 1;
  return !has_strided_mask && HasChunkedRows(args.q, args.q_dtype, args.head_dim) &&
         HasChunkedRows(args.k, args.kv_dtype, args.head_dim) &&
         HasChunkedRows(args.v, args.kv_dtype, args.value_dim) &&
         HasChunkedRows(args.out, args.dtype, args.value_dim);
}

// Whether a score is a positive multiple of `q * k`, which a `Temperature` can stand for.
inline bool IsPlain(const Attention::Args& args) {
  return Temperature::CanBe(args.scale) && args.kv_dtype == args.dtype &&
         attention::OnlyScales(args);
}

}  // namespace infini::ops::gpu::prefill
