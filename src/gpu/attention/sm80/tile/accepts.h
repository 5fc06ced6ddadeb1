#pragma once

#include "gpu/attention/sm80/layout.h"
#include "primitives/attention/attention.h"
#include "primitives/attention/score.h"

namespace infini::ops::gpu::prefill {

// Whether rows of `dim` elements can be moved 8 at a time.
inline bool HasChunkedRows(const attention::Operand& operand, DataType dtype, int dim) {
  return dim > 0 && HasRowsOf(8 * kDataTypeToSize.at(dtype), operand, dtype, dim);
}

// What both prefill kernels ask of a call.
inline bool Accepts(const Attention::Args& args) {
  return HasChunkedRows(args.q, args.dtype, args.head_dim) &&
         HasChunkedRows(args.k, args.kv_dtype, args.head_dim) &&
         HasChunkedRows(args.v, args.kv_dtype, args.value_dim) &&
         HasChunkedRows(args.out, args.dtype, args.value_dim);
}

// Whether a score is a positive multiple of `q * k`, which a `Temperature` can stand for.
inline bool IsPlain(const Attention::Args& args) {
  const bool scale_folds = args.scale > 1e-20F && args.scale < 1e20F;
  return scale_folds && args.kv_dtype == args.dtype && attention::OnlyScales(args);
}

}  // namespace infini::ops::gpu::prefill
