#include "infini/ops/linear_silu_and_mul.h"

#include "core/define.h"
#include "ops/product/lowering.h"

namespace infini::ops {

void LinearSiluAndMul::Check(const Args& args) {
  const auto& [input, weight, bias, out] = args;
  RequireFloat("input", input);
  RequireRankAtLeast("input", input, 1);
  RequireSameDataType("weight", weight, "input", input);
  RequireSameDataType("out", out, "input", input);
  Require(weight.ndim() == 2 && weight.size(0) % 2 == 0 && weight.size(1) == input.size(-1),
          "weight must have shape [2 * N, ", input.size(-1), "] to match input ", input.shape(),
          ", got ", weight.shape());
  Tensor::Shape shape = input.shape();
  shape.back() = weight.size(0) / 2;
  RequireShape("out", out, shape, "weight", weight);
  if (!bias) return;
  RequireSameDataType("bias", *bias, "input", input);
  RequireShape("bias", *bias, {weight.size(0)}, "weight", weight);
}

void LinearSiluAndMul::Lower(const Context& context, const Args& args) {
  const auto& [input, weight, bias, out] = args;
  if (input.ndim() == 1) {
    return Lower(context, {Unsqueeze(input, 0), weight, bias, Unsqueeze(out, 0)});
  }
  RunTensorProduct(context, {.a = input,
                             .b = Transpose(weight, 0, 1),
                             .addend = bias ? &*bias : nullptr,
                             .out = out,
                             .gate = Gate{.activation = Activation::kSilu}});
}

INFINI_OPS_DEFINE(LinearSiluAndMul, Using<Product, Activation::kSilu>);

}  // namespace infini::ops
