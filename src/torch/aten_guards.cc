#include "torch/aten_guards.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/result_type.h>

#include <cmath>
#include <cstdint>
#include <utility>

#include "core/check.h"
#include "core/schema.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

void GuardBatchNorm(const Context& /*context*/, const Arguments& arguments) {
  const Tensor input = arguments["input"];
  RequireRankAtLeast("input", input, 2);
  const bool is_training = !arguments.Has("training") || static_cast<bool>(arguments["training"]);
  for (const std::string_view name : {"running_mean", "running_var"}) {
    Require(is_training || !arguments[name].value().is_none(), name,
            " must be given when training is False");
  }
  for (const std::string_view name : {"weight", "bias", "running_mean", "running_var"}) {
    const std::optional<Tensor> tensor = arguments[name];
    if (!tensor) continue;
    Require(tensor->numel() >= input.size(1), name, " must have an element for each of the ",
            input.size(1), " channels of input, got ", tensor->shape());
  }
}

// ATen sizes the result with the step truncated to the dtype, and divides by it.
void GuardRange(const Context& /*context*/, const Arguments& arguments) {
  const Tensor out = arguments["out"];
  if (!arguments.Has("step") || out.dtype() != DataType::kInt64) return;
  const Scalar step = arguments["step"];
  Require(std::abs(step.real) >= 1, "step must be at least 1 in size for an int64 out, got ", step);
}

void GuardPadding(const Context& /*context*/, const Arguments& arguments) {
  const auto& parameter = arguments.schema().parameters[arguments.schema().Find("padding")];
  const Value& padding = arguments["padding"].value();
  const auto size = static_cast<std::size_t>(parameter.list_size);
  Require(padding.kind() == Value::Kind::kScalar || padding.scalars().size() >= size,
          "padding must have ", size, " elements, got ", padding);
}

void GuardLdlSolve(const Context& context, const Arguments& arguments) {
  const Tensor pivots = arguments["pivots"];
  if (context.check_only || pivots.ndim() == 0 || pivots.numel() == 0) return;
  RequireIndices("pivots", pivots);
  const std::int64_t size = Dim(pivots, -1);
  const at::Tensor rows = Borrow(pivots).to(c10::kLong).abs();
  for (const at::Tensor& extreme : {rows.min(), rows.max()}) {
    const auto row = extreme.item<std::int64_t>();
    Require(row >= 1 && row <= size, "pivots must name rows 1 to ", size, ", got ", row);
  }
}

void GuardLuUnpack(const Context& /*context*/, const Arguments& arguments) {
  if (!static_cast<bool>(arguments["unpack_pivots"])) return;
  const Tensor factors = arguments["LU_data"];
  RequireRankAtLeast("LU_data", factors, 2);
  Tensor::Shape shape;
  for (std::size_t dim = 0; dim + 2 < factors.ndim(); ++dim) shape.push_back(factors.shape()[dim]);
  shape.push_back(std::min(factors.size(-2), factors.size(-1)));
  RequireShape("LU_pivots", arguments["LU_pivots"], shape, "LU_data", factors);
}

at::Tensor TensorOrNumber(const Value& value) {
  if (value.kind() == Value::Kind::kTensor) return Borrow(value.tensor());
  return at::native::wrapped_scalar_tensor(ToAten(value.scalar()));
}

// A processor traps on the lowest integer over -1. A GPU wraps around.
void GuardIntegerDivision(const Context& context, const Arguments& arguments) {
  if (context.check_only || context.device.type() != Device::Type::kCpu) return;
  const at::Tensor input = TensorOrNumber(arguments["input"].value());
  const at::Tensor other = TensorOrNumber(arguments["other"].value());
  const c10::ScalarType dtype = at::result_type(input, other);
  if (dtype != c10::kLong && dtype != c10::kInt) return;
  const at::Tensor by_minus_one = other.to(dtype).eq(-1);
  if (!by_minus_one.any().item<bool>()) return;
  const std::int64_t lowest = dtype == c10::kLong ? INT64_MIN : INT32_MIN;
  Require(!input.to(dtype).eq(lowest).logical_and(by_minus_one).any().item<bool>(), "input holds ",
          lowest, " where other holds -1, and their quotient overflows");
}

void GuardRoundedDivision(const Context& context, const Arguments& arguments) {
  const Value& mode = arguments["rounding_mode"].value();
  if (!mode.is_none() && mode.text() == "trunc") GuardIntegerDivision(context, arguments);
}

// ATen would leave an `out` of another dtype as it is.
void GuardSameDataType(const Context& /*context*/, const Arguments& arguments) {
  RequireSameDataType("out", arguments["out"], "input", arguments["input"]);
}

constexpr std::pair<std::string_view, Guard> kGuards[] = {
    {"native_batch_norm", GuardBatchNorm},
    {"_native_batch_norm_legit", GuardBatchNorm},
    {"_batch_norm_with_update", GuardBatchNorm},
    {"arange", GuardRange},
    {"range", GuardRange},
    {"linalg_ldl_solve", GuardLdlSolve},
    {"lu_unpack", GuardLuUnpack},
    {"div", GuardRoundedDivision},
    {"divide", GuardRoundedDivision},
    {"fmod", GuardIntegerDivision},
    {"remainder", GuardIntegerDivision},
    {"_logcumsumexp", GuardSameDataType},
};

}  // namespace

Guard GuardOf(std::string_view aten_name) {
  aten_name.remove_prefix(aten_name.rfind(':') + 1);
  if (aten_name.ends_with('_')) aten_name.remove_suffix(1);
  if (aten_name.starts_with("reflection_pad") || aten_name.starts_with("replication_pad")) {
    return GuardPadding;
  }
  for (const auto& [name, guard] : kGuards) {
    if (name == aten_name) return guard;
  }
  return nullptr;
}

}  // namespace infini::ops::torch_backend
