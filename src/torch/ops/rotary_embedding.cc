#include "infini/ops/rotary_embedding.h"

#include <cstdint>

#include "core/views.h"
#include "torch/indices.h"
#include "torch/slots.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

bool TorchRotaryEmbedding(const Context& context, const RotaryEmbedding::Args& args) {
  const std::int64_t limit = Dim(args.cos_sin_cache, 0);
  const std::int64_t pairs = Dim(args.cos_sin_cache, 1) / 2;
  const at::Tensor positions = Borrow(args.positions).to(c10::kLong);
  const at::Tensor in_range = InRange(context, "positions", positions.flatten(), limit);
  if (limit == 0 || pairs == 0) return true;

  // These broadcast against `[tokens..., heads, pairs]`.
  const auto per_token = [&](const at::Tensor& rows) {
    return rows.unflatten(0, positions.sizes()).unsqueeze(-2);
  };
  const at::Tensor is_turned = per_token(in_range.unsqueeze(1));
  const at::Tensor rows = positions.flatten().clamp(0, limit - 1);
  const at::Tensor angles =
      per_token(Borrow(args.cos_sin_cache).index_select(0, rows).to(c10::kFloat));
  const at::Tensor cos = angles.narrow(-1, 0, pairs);
  const at::Tensor sin = angles.narrow(-1, pairs, pairs).mul(args.inverse ? -1 : 1);

  for (const std::optional<Tensor>& tensor : {std::optional(args.query), args.key}) {
    if (!tensor || tensor->numel() == 0) continue;
    const bool is_flat = tensor->ndim() == args.positions.ndim() + 1;
    const Tensor heads =
        is_flat ? Unflatten(*tensor, -1, Dim(*tensor, -1) / args.head_size, args.head_size)
                : *tensor;
    const Tensor turning = Narrow(heads, -1, args.rope_dim_offset, 2 * pairs);
    const auto member = [&](std::int64_t which) {
      return args.is_neox ? Narrow(turning, -1, which * pairs, pairs)
                          : Select(Unflatten(turning, -1, pairs, 2), -1, which);
    };
    const at::Tensor x = Borrow(member(0)).to(c10::kFloat);
    const at::Tensor y = Borrow(member(1)).to(c10::kFloat);
    const at::Tensor new_x = x.mul(cos).sub_(y.mul(sin)).where(is_turned, x);
    const at::Tensor new_y = y.mul(cos).add_(x.mul(sin)).where(is_turned, y);
    Store(new_x, member(0));
    Store(new_y, member(1));
  }
  return true;
}

[[maybe_unused]] const bool kRotaryEmbeddingAdded =
    AddKernel<RotaryEmbedding, TorchRotaryEmbedding>(kHandWrittenSlot, "TorchRotaryEmbedding");

}  // namespace
}  // namespace infini::ops::torch_backend
