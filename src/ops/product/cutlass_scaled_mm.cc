#include "infini/ops/cutlass_scaled_mm.h"

#include "core/define.h"
#include "ops/product/operands.h"

namespace infini::ops {
namespace {

// An int8 sum is exact, which a scale that changes along it would spoil.
void CheckInt8(const CutlassScaledMm::Args& args) {
  const auto check_scale = [](const char* name, const Tensor& scale, const Tensor::Shape& shape) {
    RequireDataType(name, scale, {DataType::kFloat32});
    Require(scale.numel() == 1 || scale.shape() == shape, name, " must have one element or shape ",
            shape, ", got ", scale.shape());
  };
  Require(Dim(args.a, 1) <= Product::kMaxInt8Depth, "a must have at most ", Product::kMaxInt8Depth,
          " columns, got ", args.a.shape());
  check_scale("scale_a", args.scale_a, {args.a.size(0), size_t{1}});
  check_scale("scale_b", args.scale_b, {size_t{1}, args.b.size(1)});
}

Product::Args Checked(const CutlassScaledMm::Args& args) {
  const auto& [a, b, scale_a, scale_b, bias, out_dtype, out] = args;
  RequireDataType("a", a, {DataType::kInt8, DataType::kFloat8E4M3});
  RequireSameDataType("b", b, "a", a);
  RequireRank("a", a, 2);
  RequireRank("b", b, 2);
  RequireShape("b", b, {a.size(1), b.size(1)}, "a", a);
  if (a.dtype() == DataType::kInt8) CheckInt8(args);
  Require(out_dtype == DataType::kFloat16 || out_dtype == DataType::kBFloat16,
          "out_dtype must be float16 or bfloat16, got ", out_dtype);
  RequireDataType("out", out, {out_dtype});
  RequireShape("out", out, {a.size(0), b.size(1)});
  if (bias) {
    RequireSameDataType("bias", *bias, "out", out);
    RequireShape("bias", *bias, {b.size(1)}, "b", b);
  }

  Product::Args product{.m = Dim(a, 0),
                        .n = Dim(b, 1),
                        .k = Dim(a, 1),
                        .dtype = out_dtype,
                        .out = ViewOf(out),
                        .epilogue = BiasEpilogue(bias),
                        .groups = {},
                        .a = FactorOf(a),
                        .b = FactorOf(b)};
  product.a.scales = ScalesOfA(scale_a, a);
  product.b.scales = ScalesOfB(scale_b, b);
  return product;
}

}  // namespace

void CutlassScaledMm::Check(const Args& args) { Checked(args); }

void CutlassScaledMm::Lower(const Context& context, const Args& args) {
  Run<Product>(context, Checked(args));
}

INFINI_OPS_DEFINE(CutlassScaledMm, Using<Product, DataType::kInt8>);

}  // namespace infini::ops
