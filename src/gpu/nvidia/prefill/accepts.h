#pragma once

#include <cstdint>

#include "gpu/nvidia/decode_attention.h"
#include "ops/attention.h"

namespace infini::ops::gpu::prefill {

inline constexpr int kMaxDim = 256;

// Whether rows of `dim` elements can be moved 8 at a time.
inline bool HasChunkedRows(const attention::Operand& operand, DataType dtype, int dim) {
  const int64_t steps = operand.entry_stride | operand.token_stride | operand.head_stride | dim;
  return operand.dim_stride == 1 && dim > 0 && dim <= kMaxDim && steps % 8 == 0 &&
         reinterpret_cast<uintptr_t>(operand.data) % (8 * kDataTypeToSize.at(dtype)) == 0;
}

// What both prefill kernels ask of a call.
inline bool Accepts(const Attention::Args& args) {
  return args.dtype != DataType::kFloat32 && !DecodeAccepts(args) &&
         HasChunkedRows(args.q, args.dtype, args.head_dim) &&
         HasChunkedRows(args.k, args.kv_dtype, args.head_dim) &&
         HasChunkedRows(args.v, args.kv_dtype, args.value_dim) &&
         HasChunkedRows(args.out, args.dtype, args.value_dim);
}

// Whether the call is softmax of a positive multiple of `q * k` within a window, and nothing more.
inline bool IsPlain(const Attention::Args& args) {
  const bool scale_folds = args.scale > 1e-20F && args.scale < 1e20F;
  return scale_folds && args.kv_dtype == args.dtype && args.mask.data == nullptr &&
         args.alibi_slopes.data == nullptr && !(args.softcap > 0);
}

}  // namespace infini::ops::gpu::prefill
