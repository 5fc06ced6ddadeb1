#include "infini/ops/cutlass_scaled_mm.h"

#include "core/define.h"
#include "primitives/product/matrix_product.h"

namespace infini::ops {
namespace {

void CheckScale(std::string_view name, const Tensor& scale, const Tensor::Shape& shape) {
  RequireDataType(name, scale, {DataType::kFloat32});
  Require(scale.numel() == 1 || scale.shape() == shape, name, " must have one element or shape ",
          shape, ", got ", scale.shape());
}

MatrixView ViewOf(const Tensor& matrix) {
  return {matrix.data(), 0, matrix.stride(0), matrix.stride(1)};
}

}  // namespace

void CutlassScaledMm::Check(const Args& args) {
  const auto& [a, b, scale_a, scale_b, bias, out_dtype, out] = args;
  RequireDataType("a", a, {DataType::kInt8});
  RequireDataType("b", b, {DataType::kInt8});
  RequireRank("a", a, 2);
  RequireRank("b", b, 2);
  RequireShape("b", b, {a.size(1), b.size(1)}, "a", a);
  Require(Dim(a, 1) <= ScaledInt8Product::kMaxDepth, "a must have at most ",
          ScaledInt8Product::kMaxDepth, " columns, got ", a.shape());
  CheckScale("scale_a", scale_a, {a.size(0), size_t{1}});
  CheckScale("scale_b", scale_b, {size_t{1}, b.size(1)});
  Require(out_dtype == DataType::kFloat16 || out_dtype == DataType::kBFloat16,
          "out_dtype must be float16 or bfloat16, got ", out_dtype);
  RequireDataType("out", out, {out_dtype});
  RequireShape("out", out, {a.size(0), b.size(1)});
  if (!bias) return;
  RequireSameDataType("bias", *bias, "out", out);
  RequireShape("bias", *bias, {b.size(1)}, "b", b);
}

void CutlassScaledMm::Lower(const Context& context, const Args& args) {
  const auto& [a, b, scale_a, scale_b, bias, out_dtype, out] = args;
  Run<ScaledInt8Product>(
      context, {.dtype = out_dtype,
                .m = Dim(a, 0),
                .n = Dim(b, 1),
                .k = Dim(a, 1),
                .a = ViewOf(a),
                .b = ViewOf(b),
                .scale_a = {scale_a.data(), 0, scale_a.numel() == 1 ? 0 : scale_a.stride(0), 0},
                .scale_b = {scale_b.data(), 0, 0, scale_b.numel() == 1 ? 0 : scale_b.stride(1)},
                .bias = bias ? MatrixView{bias->data(), 0, 0, bias->stride(0)} : MatrixView{},
                .out = ViewOf(out)});
}

INFINI_OPS_DEFINE(CutlassScaledMm, ScaledInt8Product);

}  // namespace infini::ops
