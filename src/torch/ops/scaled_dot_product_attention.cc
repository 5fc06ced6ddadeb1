#include "infini/ops/scaled_dot_product_attention.h"

#include <ATen/ops/scaled_dot_product_attention.h>

#include <cstdint>
#include <limits>
#include <optional>

#include "core/views.h"
#include "torch/flash_arguments.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

// Torch takes a mask or `is_causal`, and a float mask in the dtype of the query or in fp32.
at::Tensor MaskOf(const ScaledDotProductAttention::Args& args) {
  at::Tensor mask = Borrow(*args.attn_mask);
  // Fused kernels pad a mask whose strides are unaligned, but do not look at its address.
  if (reinterpret_cast<std::uintptr_t>(mask.const_data_ptr()) % 16 != 0) mask = mask.clone();
  while (mask.dim() < 2) mask = mask.unsqueeze(0);
  const bool is_bool = mask.scalar_type() == c10::kBool;
  if (!is_bool && args.attn_mask->dtype() != args.query.dtype()) mask = mask.to(c10::kFloat);
  if (!args.is_causal) return mask;
  const at::Tensor visible =
      mask.new_ones({Dim(args.query, -2), Dim(args.key, -2)}, c10::kBool).tril_();
  if (is_bool) return mask.logical_and(visible);
  return mask.where(visible, -std::numeric_limits<double>::infinity());
}

bool TorchAttention(const Context& /*context*/, const ScaledDotProductAttention::Args& args) {
  std::optional<at::Tensor> mask;
  if (args.attn_mask) mask = MaskOf(args);
  at::Tensor query = BorrowRows(args.query);
  at::Tensor key = BorrowRows(args.key);
  at::Tensor value = BorrowRows(args.value);
  if (mask && mask->is_floating_point() && mask->scalar_type() != query.scalar_type()) {
    // On a GPU the two must agree.
    for (at::Tensor* tensor : {&query, &key, &value}) *tensor = tensor->to(c10::kFloat);
  }
  std::optional<double> scale;
  if (args.scale) scale = PositiveScale(args.scale, query);
  const bool has_groups = args.enable_gqa && query.dim() > 2 && key.dim() > 2 && value.dim() > 2;
  Store(at::scaled_dot_product_attention(query, key, value, mask, args.dropout_p,
                                         args.is_causal && !mask, scale, has_groups),
        args.out);
  return true;
}

[[maybe_unused]] const bool kAttentionAdded =
    AddKernel<ScaledDotProductAttention, TorchAttention>(kHandWrittenSlot, "TorchAttention");

}  // namespace
}  // namespace infini::ops::torch_backend
