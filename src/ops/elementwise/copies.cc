#include <cmath>

#include "core/define.h"
#include "infini/ops/cast.h"
#include "infini/ops/cat.h"
#include "infini/ops/copy.h"
#include "infini/ops/fill.h"
#include "infini/ops/rearrange_infinilm.h"
#include "infini/ops/zeros_infinilm.h"
#include "primitives/elementwise/any_element.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops {
namespace {

void RequireBroadcast(std::string_view name, const Tensor& source, const Tensor& out) {
  Require(source.shape() == out.shape() || BroadcastTo(source, out.shape()).has_value(), name,
          " must broadcast to out ", out.shape(), ", got ", source.shape());
}

// As in PyTorch, a fraction may be lost and a negative integer may wrap into an unsigned dtype.
bool Holds(DataType dtype, const Scalar& value) {
  if (dtype == DataType::kBool) return true;
  if (value.imag != 0 && !IsComplex(dtype)) return false;
  const Scalar stored = LoadElement(ElementBytes(value, dtype).bytes, dtype, 0);
  if (!IsInteger(dtype)) {
    return (std::isfinite(stored.real) || !std::isfinite(value.real)) &&
           (std::isfinite(stored.imag) || !std::isfinite(value.imag));
  }
  if (!value.IsIntegral()) return stored.real == std::trunc(value.real);
  if (value.real < 0 && !IsSignedInteger(dtype)) {
    return -value.real < std::ldexp(1.0, static_cast<int>(8 * kDataTypeToSize.at(dtype)));
  }
  return stored.integer == value.integer && stored.real == value.real;
}

bool IsPassedOver(const Tensor& tensor) { return tensor.ndim() == 1 && tensor.size(0) == 0; }

// The first tensor that counts, or if none does, the last.
const Tensor& Leader(Span<Value> tensors) {
  std::size_t i = 0;
  while (i + 1 < tensors.size() && IsPassedOver(tensors[i].tensor())) ++i;
  return tensors[i].tensor();
}

}  // namespace

void Copy::Check(const Args& args) { RequireBroadcast("src", args.src, args.out); }

void Copy::Lower(const Context& context, const Args& args) {
  if (args.src.device() != args.out.device()) {
    Fail(Error::Kind::kUnsupported, "cannot copy from ", args.src.device(), " to ",
         args.out.device());
  }
  Run<ConvertElements>(context, {args.src, args.out});
}

INFINI_OPS_DEFINE(Copy, ConvertElements);

void Cast::Check(const Args& args) {
  RequireShape("out", args.out, args.input.shape(), "input", args.input);
}

void Cast::Lower(const Context& context, const Args& args) {
  Run<ConvertElements>(context, {args.input, args.out});
}

INFINI_OPS_DEFINE(Cast, ConvertElements);

void Fill::Check(const Args& args) {
  RequireShape("out", args.out, args.input.shape(), "input", args.input);
  if (args.value.kind() == Value::Kind::kTensor) {
    Require(args.value.tensor().numel() == 1, "value must have one element, got ", args.value);
  } else {
    Require(Holds(args.out.dtype(), args.value.scalar()), "value must fit ", args.out.dtype(),
            ", got ", args.value);
  }
}

void Fill::Lower(const Context& context, const Args& args) {
  if (args.value.kind() == Value::Kind::kScalar) {
    return Run<FillElements>(context, {args.value.scalar(), args.out});
  }
  const Tensor& value = args.value.tensor();
  Run<ConvertElements>(context,
                       {Tensor(value.address(), {}, value.dtype(), value.device()), args.out});
}

INFINI_OPS_DEFINE(Fill, FillElements, ConvertElements);

void Cat::Check(const Args& args) {
  Require(!args.tensors.empty(), "tensors must not be an empty list");
  const Tensor& leader = Leader(args.tensors);
  RequireRankAtLeast("tensors", leader, 1);
  // PyTorch takes any `dim` when there is nothing to join.
  const std::size_t dim = IsPassedOver(leader) ? 0 : RequireDimension("dim", args.dim, leader);
  Tensor::Shape shape = leader.shape();
  Tensor::Size total = 0;
  for (std::size_t i = 0; i < args.tensors.size(); ++i) {
    const Tensor& tensor = args.tensors[i].tensor();
    if (IsPassedOver(tensor)) continue;
    if (tensor.dtype() != args.out.dtype()) {
      RequireSameDataType(Join({"tensors[", i, "]"}), tensor, "out", args.out);
    }
    if (tensor.ndim() == shape.size()) shape[dim] = tensor.shape()[dim];
    Require(tensor.shape() == shape, "tensors[", i, "] must match ", leader.shape(),
            " in every dimension but ", dim, ", got ", tensor.shape());
    Require(!__builtin_add_overflow(total, shape[dim], &total), "tensors[", i,
            "] makes the result too large to address, with shape ", shape);
  }
  shape[dim] = total;
  RequireShape("out", args.out, shape);
}

void Cat::Lower(const Context& context, const Args& args) {
  std::int64_t start = 0;
  for (const Value& value : args.tensors) {
    const Tensor& tensor = value.tensor();
    if (tensor.numel() == 0) continue;
    Run<ConvertElements>(context,
                         {tensor, Narrow(args.out, args.dim, start, Dim(tensor, args.dim))});
    start += Dim(tensor, args.dim);
  }
}

INFINI_OPS_DEFINE(Cat, ConvertElements);

void RearrangeInfinilm::Forward(const Context& context, const Arguments& arguments) {
  const Copy::Args args{arguments["input"], false, arguments["out"]};
  RequireBroadcast("input", args.src, args.out);
  Run<Copy>(context, args);
}

INFINI_OPS_DEFINE(RearrangeInfinilm, Copy);

void ZerosInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Run<Fill>(context, {arguments["input"], Value(Scalar::Int(0)), arguments["out"]});
}

INFINI_OPS_DEFINE(ZerosInfinilm, Fill);

}  // namespace infini::ops
