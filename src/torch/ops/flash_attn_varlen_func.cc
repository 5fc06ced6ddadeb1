// Slot 8: the FlashAttention-2 kernel that comes with torch, and the formula where it has none.

#include "infini/ops/flash_attn_varlen_func.h"

#include <ATen/ops/_flash_attention_forward.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "core/check.h"
#include "primitives/attention/operator_features.h"
#include "torch/flash_arguments.h"
#include "torch/plain_attention.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

bool AtenFlashAttention(const Context& context, const FlashAttnVarlenFunc::Args& args) {
  if (!FlashTakes(args.q, args.v) || args.cu_seqlens_q.numel() < 2) return false;
  if (!HasTorchKernel("aten::_flash_attention_forward", context.device.type())) return false;
  const VarlenInputs in(args);
  const auto results = at::_flash_attention_forward(
      in.q, in.k, in.v, in.cu_seqlens_q, in.cu_seqlens_k, in.max_seqlen_q, in.max_seqlen_k,
      /*dropout_p=*/0, args.causal, /*return_debug_mask=*/false, in.scale, in.window_left,
      in.window_right);
  Store(std::get<0>(results), args.out);
  if (args.softmax_lse) Store(std::get<1>(results), *args.softmax_lse);
  return true;
}

// Running totals on the host, which waits for them.
std::vector<std::int64_t> ReadOffsets(const char* name, const Tensor& offsets, std::int64_t total,
                                      std::int64_t longest) {
  const at::Tensor on_host = Borrow(offsets).to(c10::kCPU, c10::kLong).contiguous();
  const std::int64_t* const first = on_host.const_data_ptr<std::int64_t>();
  std::vector<std::int64_t> values(first, first + on_host.numel());
  for (std::size_t b = 1; b < values.size(); ++b) {
    RequireIndex(name, values[b], total + 1);
    RequireIndex(name, values[b - 1], values[b] + 1);
    RequireIndex(name, values[b], values[b - 1] + std::min(longest, total) + 1);
  }
  return values;
}

at::Tensor Dequantized(const Tensor& tokens, const std::optional<Tensor>& scale) {
  if (tokens.element_size() > 1 || !scale) return Borrow(tokens);
  return Borrow(tokens).to(c10::kFloat).mul(Borrow(*scale).reshape({-1, 1}));
}

bool AtenPlainAttention(const Context& /*context*/, const FlashAttnVarlenFunc::Args& args) {
  if (!args.cu_seqlens_k) return false;
  const auto queries =
      ReadOffsets("cu_seqlens_q", args.cu_seqlens_q, Dim(args.q, 0), args.max_seqlen_q);
  const auto keys = ReadOffsets("cu_seqlens_k", *args.cu_seqlens_k, Dim(args.k, 0), Dim(args.k, 0));
  const auto head_dim = static_cast<double>(std::max<Tensor::Size>(args.q.size(2), 1));
  AttentionOptions options{args.softmax_scale.value_or(1 / std::sqrt(head_dim)), args.softcap,
                           WindowSide(args.window_size[0]),
                           args.causal ? 0 : WindowSide(args.window_size[1])};
  if (args.sinks) options.sinks = Borrow(*args.sinks);
  for (std::size_t b = 1; b < queries.size(); ++b) {
    const auto own_queries = [&](const Tensor& tensor, Tensor::Index dim) {
      return Narrow(tensor, dim, queries[b - 1], queries[b] - queries[b - 1]);
    };
    const auto own_keys = [&](const Tensor& tensor) {
      return Narrow(tensor, 0, keys[b - 1], keys[b] - keys[b - 1]);
    };
    const auto [out, lse] =
        PlainAttention(Borrow(own_queries(args.q, 0)), Dequantized(own_keys(args.k), args.k_scale),
                       Dequantized(own_keys(args.v), args.v_scale), options);
    Store(out, own_queries(args.out, 0));
    if (args.softmax_lse) Store(lse, own_queries(*args.softmax_lse, 1));
  }
  return true;
}

using attention::Feature;

// Torch builds its fused kernel without pages, ALiBi and a soft cap.
constexpr Features kFusedFeatures(kHalfFloats, Feature::kWindow, Feature::kLogSumExp);
constexpr Features kPlainFeatures(kFloats, kFloat8s, Feature::kWindow, Feature::kSoftcap,
                                  Feature::kSinks, Feature::kLogSumExp);

[[maybe_unused]] const bool kVarlenAdded[] = {
    AddKernel<FlashAttnVarlenFunc, AtenFlashAttention>(kAtenSlot, "AtenFlashAttention",
                                                       kFusedFeatures, /*priority=*/1),
    AddKernel<FlashAttnVarlenFunc, AtenPlainAttention>(kAtenSlot, "AtenPlainAttention",
                                                       kPlainFeatures),
};

}  // namespace
}  // namespace infini::ops::torch_backend
