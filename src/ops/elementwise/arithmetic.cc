#include <cmath>

#include "core/define.h"
#include "infini/ops/add.h"
#include "infini/ops/mul.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops {
namespace {

void CheckBinary(const Tensor& input, const Tensor& other, const Tensor& out) {
  RequireRealNumbers("input", input);
  RequireSameDataType("other", other, "input", input);
  RequireSameDataType("out", out, "input", input);
  if (input.shape() == out.shape() && other.shape() == out.shape()) return;
  const std::optional<Tensor::Shape> shape = BroadcastShapes(input.shape(), other.shape());
  Require(shape.has_value(), "other must broadcast with input ", input.shape(), ", got ",
          other.shape());
  Require(out.shape() == *shape, "out must have shape ", *shape, " to match input ", input.shape(),
          " and other ", other.shape(), ", got ", out.shape());
}

bool IsWhole(const Scalar& number) {
  return number.IsIntegral() ||
         (number.real == std::trunc(number.real) && std::abs(number.real) < 0x1p63);
}

}  // namespace

void Add::Check(const Args& args) {
  CheckBinary(args.input, args.other, args.out);
  Require(args.alpha.kind != Scalar::Kind::kComplex, "alpha must be real, got ", args.alpha);
  Require(!IsInteger(args.out.dtype()) || IsWhole(args.alpha),
          "alpha must be a 64-bit whole number for ", args.out.dtype(), " tensors, got ",
          args.alpha);
}

void Add::Lower(const Context& context, const Args& args) {
  Scalar alpha = args.alpha;
  if (IsInteger(args.out.dtype()) && !alpha.IsIntegral()) {
    alpha = Scalar::Int(static_cast<std::int64_t>(alpha.real));
  }
  Run<MapElements>(context, {MapElements::Function::kAdd, args.input, args.other, args.out, alpha});
}

INFINI_OPS_DEFINE(Add, MapElements);

void Mul::Check(const Args& args) { CheckBinary(args.input, args.other, args.out); }

void Mul::Lower(const Context& context, const Args& args) {
  Run<MapElements>(context, {MapElements::Function::kMul, args.input, args.other, args.out});
}

INFINI_OPS_DEFINE(Mul, MapElements);

}  // namespace infini::ops
