#include "infini/ops/scaled_dot_product_attention.h"

#include <ATen/ops/scaled_dot_product_attention.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "core/views.h"
#include "primitives/attention/operator_features.h"
#include "torch/flash_arguments.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// Torch takes a mask or `is_causal`, and a float mask in the dtype of the query or in fp32.
at::Tensor MaskOf(const ScaledDotProductAttention::Args& args) {
  at::Tensor mask = Borrow(*args.attn_mask);
  while (mask.dim() < 2) mask = mask.unsqueeze(0);
  // Fused kernels fault on a mask that repeats along the keys, or starts at an odd address.
  std::vector<std::int64_t> sizes = mask.sizes().vec();
  sizes.back() = Dim(args.key, -2);
  mask = mask.expand(sizes);
  if (mask.stride(-1) != 1 || reinterpret_cast<std::uintptr_t>(mask.const_data_ptr()) % 16 != 0) {
    mask = mask.clone(c10::MemoryFormat::Contiguous);
  }
  const bool is_bool = mask.scalar_type() == c10::kBool;
  if (!is_bool && args.attn_mask->dtype() != args.query.dtype()) mask = mask.to(c10::kFloat);
  if (!args.is_causal) return mask;
  const at::Tensor visible =
      mask.new_ones({Dim(args.query, -2), Dim(args.key, -2)}, c10::kBool).tril_();
  if (is_bool) return mask.logical_and(visible);
  return mask.where(visible, kHidden);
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
  const at::Tensor result = at::scaled_dot_product_attention(
      query, key, value, mask, args.dropout_p, args.is_causal && !mask, scale, has_groups);
  if (mask) {  // For a query that sees no key, cuDNN's kernel does not give zeros.
    const at::Tensor visible = mask->is_floating_point() ? mask->ne(kHidden) : *mask;
    result.masked_fill_(visible.any(-1, /*keepdim=*/true).logical_not_(), 0);
  }
  Store(result, args.out);
  return true;
}

[[maybe_unused]] const bool kAttentionAdded = AddKernel<ScaledDotProductAttention, TorchAttention>(
    kHandWrittenSlot, "TorchAttention",
    Features(kFloats, attention::kMasks, attention::Feature::kWindow,
             attention::Feature::kDropout));

}  // namespace
}  // namespace infini::ops::torch_backend
