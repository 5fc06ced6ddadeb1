#include "infini/ops/quantized_linear.h"

#include "core/define.h"
#include "ops/product/lowering.h"
#include "ops/product/operands.h"

namespace infini::ops {
namespace {

std::optional<Gate> GateOf(const QuantizedLinear::Args& args) {
  if (!args.activation.empty()) return GateNamed(args.activation, args.activation_params);
  Require(args.activation_params.empty(),
          "activation_params must be empty without an activation, got ", args.activation_params);
  return std::nullopt;
}

}  // namespace

void QuantizedLinear::Check(const Args& args) {
  const Tensor &input = args.input, &packed = args.packed;
  RequireFloat("input", input);
  RequireRankAtLeast("input", input, 1);
  RequireSameDataType("out", args.out, "input", input);
  const PackedMatrices weights = PackedMatricesOf(packed, args.format, Dim(input, -1));

  const bool has_experts = packed.ndim() == 3;
  Require(args.offs.has_value() == has_experts, "offs must be ", has_experts ? "given" : "None",
          " to match packed ", packed.shape());
  if (args.offs) {
    RequireRank("input", input, 2);
    RaggedGroups(*args.offs, weights.count);
  }

  const Tensor::Size n = packed.size(-2), columns_per_output = GateOf(args) ? 2 : 1;
  Require(n % columns_per_output == 0,
          "packed must have an even number of rows for an activation, got ", packed.shape());
  Tensor::Shape shape = input.shape();
  shape.back() = n / columns_per_output;
  RequireShape("out", args.out, shape, "packed", packed);
  if (!args.bias) return;
  RequireSameDataType("bias", *args.bias, "input", input);
  RequireShape("bias", *args.bias, {packed.shape().begin(), packed.shape().end() - 1}, "packed",
               packed);
}

void QuantizedLinear::Lower(const Context& context, const Args& args) {
  const PackedMatrices weights = PackedMatricesOf(args.packed, args.format, Dim(args.input, -1));
  Product::Args product;
  product.n = weights.format.n;
  product.b = {{weights.data, weights.stride_bytes, 0, 0}, DataType::kUInt8, {}, weights.format};
  product.may_quantize_input = args.quantize_input;
  product.epilogue = BiasEpilogue(args.bias);
  if (const std::optional<Gate> gate = GateOf(args)) {
    product.epilogue.is_gated = true;
    product.epilogue.gate = *gate;
  }
  if (args.offs) product.groups = RaggedGroups(*args.offs, weights.count);
  RunOnRows(context, product, args.input, args.out);
}

INFINI_OPS_DEFINE(QuantizedLinear, Using<Product, PackedLayout::kInt4>);

}  // namespace infini::ops
