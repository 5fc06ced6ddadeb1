#pragma once

// What FlashAttention-2 needs of its arguments, in ATen's copy as in its own package.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "infini/ops/flash_attn_varlen_func.h"

namespace infini::ops::torch_backend {

// One head size that is a multiple of 8 and at most 256.
bool FlashTakes(const Tensor& q, const Tensor& v);

// Pages hold a multiple of 256 tokens, and a cache is too large to copy for its alignment.
bool FlashTakesCache(const Tensor& cache, bool is_paged);

// With rows that start at multiples of 16 bytes; a copy if need be.
at::Tensor BorrowRows(const Tensor& tensor);

std::optional<at::Tensor> BorrowInt32(const std::optional<Tensor>& tensor);

// Fused kernels scale after they mask and take the maximum, which is right only for a positive
// scale. Gives one, and moves its sign into `query`.
double PositiveScale(std::optional<double> scale, at::Tensor& query);

// One side of the window as an `int`; -1 is unbounded.
std::int64_t WindowSide(const Scalar& side);

// The arguments that ATen's varlen kernel and FlashAttention's share.
struct VarlenInputs {
  explicit VarlenInputs(const FlashAttnVarlenFunc::Args& args);

  at::Tensor q, k, v, cu_seqlens_q, cu_seqlens_k;
  std::int64_t max_seqlen_q, max_seqlen_k, window_left, window_right;
  double scale;
};

}  // namespace infini::ops::torch_backend
