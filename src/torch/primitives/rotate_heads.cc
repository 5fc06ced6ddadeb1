#include <cstdint>
#include <optional>

#include "core/views.h"
#include "torch/indices.h"
#include "torch/primitives/primitives.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

void Normalize(const Tensor& heads, const std::optional<Tensor>& weight,
               const RotateHeads::Norms& norms) {
  if (!weight || heads.numel() == 0) return;
  const at::Tensor values = Borrow(heads).to(c10::kFloat);
  const at::Tensor factors = Borrow(*weight).to(c10::kFloat).add(norms.weight_bias);
  Store(values.mul(values.square().mean(-1, /*keepdim=*/true).add(norms.eps).rsqrt()).mul(factors),
        heads);
}

// From `[3, S, 1, pairs]` to `[1, S, 1, pairs]`.
at::Tensor FromTheirAxes(const at::Tensor& angles, const RotateHeads::Axes& axes) {
  constexpr int kAxes = RotateHeads::Axes::kCount;
  const at::Tensor pair = angles.new_ones({angles.size(-1)}, c10::kLong).cumsum(0).sub(1);
  at::Tensor chosen = angles.narrow(0, 0, 1);
  std::int64_t start = 0;
  for (int axis = 1; axis < kAxes; ++axis) {
    start += axes.sections[axis - 1];
    const at::Tensor is_on_axis =
        axes.are_interleaved
            ? pair.remainder(kAxes).eq(axis).logical_and(pair.lt(kAxes * axes.sections[axis]))
            : pair.ge(start);
    chosen = angles.narrow(0, axis, 1).where(is_on_axis, chosen);
  }
  return chosen;
}

}  // namespace

at::Tensor Turned(const at::Tensor& heads, const at::Tensor& cos, const at::Tensor& sin,
                  bool is_neox) {
  const std::int64_t pairs = cos.size(-1);
  at::Tensor result = heads.to(c10::kFloat, /*non_blocking=*/false, /*copy=*/true);
  const auto member = [&](std::int64_t which) {
    return is_neox ? result.narrow(-1, which * pairs, pairs)
                   : result.slice(-1, which, 2 * pairs, 2);
  };
  const at::Tensor x = member(0);
  const at::Tensor y = member(1);
  const at::Tensor x_sin = x.mul(sin);
  x.mul_(cos).sub_(y.mul(sin));
  y.mul_(cos).add_(x_sin);
  return result;
}

bool TorchRotateHeads(const Context& context, const RotateHeads::Args& args) {
  if (args.positions.numel() == 0) return true;
  const std::int64_t limit = Dim(args.cos, 0);
  const at::Tensor positions = Borrow(args.positions).to(c10::kLong);
  const at::Tensor in_range = InRange(context, args.positions_name, positions.flatten(), limit);
  if (args.norms) {
    Normalize(args.norms->query, args.norms->query_weight, *args.norms);
    Normalize(args.norms->key, args.norms->key_weight, *args.norms);
  }
  if (limit == 0) return true;

  const auto per_token = [&](const at::Tensor& rows) {
    return rows.unflatten(0, positions.sizes()).unsqueeze(-2);
  };
  const at::Tensor rows = positions.flatten().clamp(0, limit - 1);
  at::Tensor cos = per_token(Borrow(args.cos).index_select(0, rows).to(c10::kFloat));
  at::Tensor sin = per_token(Borrow(args.sin).index_select(0, rows).to(c10::kFloat));
  if (args.inverse) sin.neg_();
  at::Tensor is_turned = per_token(in_range.unsqueeze(1));
  if (args.axes) {
    cos = FromTheirAxes(cos, *args.axes);
    sin = FromTheirAxes(sin, *args.axes);
    is_turned = is_turned.all(0, /*keepdim=*/true);
  }

  const auto turn = [&](const Tensor& input, const Tensor& out) {
    if (out.numel() == 0) return;
    Store(Turned(Borrow(input), cos, sin, args.is_neox).where(is_turned, Borrow(out)), out);
  };
  turn(args.query, args.query_out);
  turn(args.key, args.key_out);
  return true;
}

}  // namespace infini::ops::torch_backend
