#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

namespace infini::ops::torch_backend {

// Query `i` stands at key `c = i + Lk - Lq`, and sees `[c - window_left, c + window_right]`.
struct AttentionOptions {
  double scale;
  double softcap;            // Off unless positive.
  std::int64_t window_left;  // -1 is unbounded.
  std::int64_t window_right;
  at::Tensor alibi_slopes = {};  // `[heads, 1]`, if defined.
  at::Tensor sinks = {};         // `[heads]`, if defined.
};

// Attention of one sequence by its formula, for what no fused kernel of torch takes. The tensors
// are `[tokens, heads, dim]`. Gives the fp32 result, and the log-sum-exp `[heads, queries]`.
std::pair<at::Tensor, at::Tensor> PlainAttention(const at::Tensor& q, const at::Tensor& k,
                                                 const at::Tensor& v,
                                                 const AttentionOptions& options);

}  // namespace infini::ops::torch_backend
