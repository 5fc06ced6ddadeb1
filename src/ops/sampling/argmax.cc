#include "infini/ops/argmax.h"

#include "core/define.h"
#include "primitives/sampling/first_maximum.h"

namespace infini::ops {
namespace {

// Whether the whole input is one row.
bool Flattens(const Argmax::Args& args) { return !args.dim || args.input.ndim() <= 1; }

Tensor::Shape OutputShape(const Argmax::Args& args) {
  const std::size_t reduced = args.dim ? RequireDimension("dim", *args.dim, args.input) : 0;
  Tensor::Shape shape;
  for (std::size_t dim = 0; dim < args.input.ndim(); ++dim) {
    if (args.dim && dim != reduced) {
      shape.push_back(args.input.shape()[dim]);
    } else {
      Require(args.input.shape()[dim] > 0, "input must not be empty along dimension ", dim,
              ", got shape ", args.input.shape());
      if (args.keepdim) shape.push_back(1);
    }
  }
  return shape;
}

}  // namespace

void Argmax::Check(const Args& args) {
  RequireDataType(
      "input", args.input,
      {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32, DataType::kFloat64,
       DataType::kInt8, DataType::kInt16, DataType::kInt32, DataType::kInt64, DataType::kUInt8});
  RequireShape("out", args.out, OutputShape(args), "input", args.input);
  RequireIndices("out", args.out);
  const Tensor::Size width = Flattens(args) ? args.input.numel() : args.input.size(*args.dim);
  Require(args.out.dtype() == DataType::kInt64 || width <= Tensor::Size{1} << 31,
          "out must be int64 to index ", width, " elements, got ", args.out.dtype());
}

void Argmax::Lower(const Context& context, const Args& args) {
  if (args.out.numel() == 0) return;
  Tensor firsts = args.input;  // Each row's first element.
  Tensor row = args.input;
  Tensor out = args.out;
  if (!Flattens(args)) {
    firsts = Select(args.input, *args.dim, 0);
    row = Tensor(row.address(), {row.size(*args.dim)}, row.dtype(), row.device(),
                 {row.stride(*args.dim)});
    if (args.keepdim) out = Select(args.out, *args.dim, 0);
  }
  Run<FirstMaximum>(context, {args.input.data(), args.input.dtype(), out.data(), out.dtype(),
                              StridedSpace<2>({&firsts, &out}, Flattens(args) ? 0 : out.ndim()),
                              StridedSpace<1>({&row}, row.ndim())});
}

INFINI_OPS_DEFINE(Argmax, FirstMaximum);

}  // namespace infini::ops
