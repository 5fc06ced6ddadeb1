#include "infini/ops/grouped_mm.h"

#include "core/define.h"
#include "ops/product/operands.h"

namespace infini::ops {
namespace {

void CheckDataTypes(const GroupedMm::Args& args) {
  RequireDataType(
      "mat_a", args.mat_a,
      {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32, DataType::kFloat8E4M3});
  RequireSameDataType("mat_b", args.mat_b, "mat_a", args.mat_a);
  const bool is_fp8 = args.mat_a.dtype() == DataType::kFloat8E4M3;
  if (is_fp8) {
    RequireDataType("out", args.out, {DataType::kFloat16, DataType::kBFloat16});
  } else {
    RequireSameDataType("out", args.out, "mat_a", args.mat_a);
  }
  Require(args.scale_a.has_value() == is_fp8 && args.scale_b.has_value() == is_fp8,
          "scale_a and scale_b must both be ", is_fp8 ? "given" : "None", " to match mat_a ",
          args.mat_a);
  if (args.bias) RequireSameDataType("bias", *args.bias, "out", args.out);
}

Product::Args Checked(const GroupedMm::Args& args) {
  const auto& [a, b, offs, bias, scale_a, scale_b, out] = args;
  CheckDataTypes(args);
  RequireRank("mat_a", a, 2);
  RequireRank("mat_b", b, 3);
  RequireShape("mat_b", b, {b.size(0), a.size(1), b.size(2)}, "mat_a", a);
  RequireShape("out", out, {a.size(0), b.size(2)});
  if (bias) RequireShape("bias", *bias, {b.size(0), b.size(2)}, "mat_b", b);

  Product::Args product{.m = Dim(a, 0),
                        .n = Dim(b, 2),
                        .k = Dim(a, 1),
                        .dtype = out.dtype(),
                        .out = ViewOf(out),
                        .epilogue = BiasEpilogue(bias),
                        .groups = RaggedGroups(offs, Dim(b, 0)),
                        .a = FactorOf(a),
                        .b = FactorOf(b)};
  if (scale_a) product.a.scales = ScalesOfA(*scale_a, a);
  if (scale_b) product.b.scales = ScalesOfB(*scale_b, b);
  return product;
}

}  // namespace

void GroupedMm::Check(const Args& args) { Checked(args); }

void GroupedMm::Lower(const Context& context, const Args& args) {
  Run<Product>(context, Checked(args));
}

INFINI_OPS_DEFINE(GroupedMm, Using<Product, Product::Feature::kRaggedGroups>);

}  // namespace infini::ops
