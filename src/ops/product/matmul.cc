#include "infini/ops/matmul.h"

#include "core/define.h"
#include "infini/ops/gemm.h"
#include "ops/product/lowering.h"

namespace infini::ops {
namespace {

Tensor::Shape BatchShape(const Tensor& tensor) {
  const Tensor::Shape& shape = tensor.shape();
  return {shape.begin(), shape.size() > 2 ? shape.end() - 2 : shape.begin()};
}

// Checks two factors by the rules of `torch.matmul`, and gives the shape of their product.
Tensor::Shape ProductShape(std::string_view a_name, const Tensor& a, std::string_view b_name,
                           const Tensor& b) {
  RequireFloat(a_name, a);
  RequireSameDataType(b_name, b, a_name, a);
  RequireRankAtLeast(a_name, a, 1);
  RequireRankAtLeast(b_name, b, 1);
  Require(b.size(b.ndim() == 1 ? 0 : -2) == a.size(-1), b_name, " must have ", a.size(-1),
          " rows to match ", a_name, " ", a.shape(), ", got ", b.shape());
  std::optional<Tensor::Shape> shape = BroadcastShapes(BatchShape(a), BatchShape(b));
  if (!shape) {
    Fail(Error::Kind::kArgument, b_name,
         " must have batch dimensions that broadcast with those of ", a_name, " ", a.shape(),
         ", got ", b.shape());
  }
  if (a.ndim() > 1) shape->push_back(a.size(-2));
  if (b.ndim() > 1) shape->push_back(b.size(-1));
  return *shape;
}

Tensor TransposedIf(bool transpose, const Tensor& tensor) {
  return transpose ? Transpose(tensor, -2, -1) : tensor;
}

Tensor::Shape GemmShape(const Tensor& a, bool trans_a, const Tensor& b, bool trans_b) {
  Require(a.ndim() == 2 || a.ndim() == 3, "a must have 2 or 3 dimensions, got ", a.shape());
  Require(b.ndim() == 2 || b.ndim() == 3, "b must have 2 or 3 dimensions, got ", b.shape());
  return ProductShape(trans_a ? "transposed a" : "a", TransposedIf(trans_a, a),
                      trans_b ? "transposed b" : "b", TransposedIf(trans_b, b));
}

}  // namespace

void Matmul::Check(const Args& args) {
  RequireShape("out", args.out, ProductShape("input", args.input, "other", args.other));
  RequireSameDataType("out", args.out, "input", args.input);
}

void Matmul::Lower(const Context& context, const Args& args) {
  const auto& [input, other, out] = args;
  if (other.ndim() == 1) return Lower(context, {input, Unsqueeze(other, -1), Unsqueeze(out, -1)});
  if (input.ndim() == 1) return Lower(context, {Unsqueeze(input, 0), other, Unsqueeze(out, -2)});
  RunTensorProduct(context, {input, other, nullptr, out});
}

INFINI_OPS_DEFINE(Matmul, Product);

void Gemm::Forward(const Context& context, const Arguments& arguments) {
  const std::optional<Tensor> c = arguments["c"];
  const std::optional<double> alpha = arguments["alpha"];
  const std::optional<double> beta = arguments["beta"];
  const std::optional<int64_t> trans_a = arguments["trans_a"];
  const std::optional<int64_t> trans_b = arguments["trans_b"];
  Run<Gemm>(context, {arguments["a"], arguments["b"], c, alpha.value_or(1),
                      c && arguments.Has("beta") ? beta.value_or(1) : 0, trans_a.value_or(0) != 0,
                      trans_b.value_or(0) != 0, arguments[arguments.Has("y") ? "y" : "c"]});
}

void Gemm::Check(const Args& args) {
  const Tensor::Shape shape = GemmShape(args.a, args.trans_a, args.b, args.trans_b);
  const bool in_place =
      args.c && args.c->data() == args.y.data() && args.c->shape() == args.y.shape();
  RequireShape(in_place ? "c" : "y", args.y, shape);
  RequireSameDataType(in_place ? "c" : "y", args.y, "a", args.a);
  if (!args.c) return;
  RequireSameDataType("c", *args.c, "a", args.a);
  Require(BroadcastTo(*args.c, shape).has_value(), "c must broadcast to y ", shape, ", got ",
          args.c->shape());
}

void Gemm::Lower(const Context& context, const Args& args) {
  RunTensorProduct(context, {TransposedIf(args.trans_a, args.a), TransposedIf(args.trans_b, args.b),
                             args.c ? &*args.c : nullptr, args.y, static_cast<float>(args.alpha),
                             static_cast<float>(args.beta)});
}

Tensor::Shape Gemm::OutputShape(const Tensor& a, const Tensor& b) {
  try {
    return GemmShape(a, false, b, false);
  } catch (const Error& error) {
    throw Error(error.kind(), Join({"gemm: ", error.what()}));
  }
}

INFINI_OPS_DEFINE(Gemm, Product);

}  // namespace infini::ops
