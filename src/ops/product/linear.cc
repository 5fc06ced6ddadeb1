#include "infini/ops/linear.h"

#include "core/define.h"
#include "ops/product/lowering.h"

namespace infini::ops {

void Linear::Check(const Args& args) {
  const auto& [input, weight, bias, out] = args;
  RequireFloat("input", input);
  RequireRankAtLeast("input", input, 1);
  RequireSameDataType("weight", weight, "input", input);
  if (out.dtype() != DataType::kFloat32) RequireSameDataType("out", out, "input", input);
  Require((weight.ndim() == 1 || weight.ndim() == 2) && weight.size(-1) == input.size(-1),
          "weight must have shape [N, ", input.size(-1), "] to match input ", input.shape(),
          ", got ", weight.shape());

  Tensor::Shape shape = input.shape();
  shape.pop_back();
  if (weight.ndim() == 2) shape.push_back(weight.size(0));
  RequireShape("out", out, shape, "weight", weight);
  if (!bias) return;
  RequireSameDataType("bias", *bias, "input", input);
  Require(BroadcastTo(*bias, shape).has_value(), "bias must broadcast to out ", shape, ", got ",
          bias->shape());
}

void Linear::Lower(const Context& context, const Args& args) {
  const auto& [input, weight, bias, out] = args;
  if (weight.ndim() == 1) {
    std::optional<Tensor> column_bias;
    if (bias) column_bias = Unsqueeze(*bias, -1);
    return Lower(context, {input, Unsqueeze(weight, 0), column_bias, Unsqueeze(out, -1)});
  }
  if (input.ndim() == 1) {
    return Lower(context, {Unsqueeze(input, 0), weight, bias, Unsqueeze(out, 0)});
  }
  RunTensorProduct(context, {input, Transpose(weight, 0, 1), bias ? &*bias : nullptr, out});
}

INFINI_OPS_DEFINE(Linear, Product);

}  // namespace infini::ops
