// The operators that lower to `NormalizeRows`.

#include "core/define.h"
#include "infini/ops/add_rms_norm.h"
#include "infini/ops/fused_add_rms_norm.h"
#include "infini/ops/layer_norm.h"
#include "infini/ops/rms_norm.h"
#include "infini/ops/rms_norm_gated.h"
#include "infini/ops/rms_norm_quant.h"
#include "ops/quantization.h"
#include "primitives/norm/normalize_rows.h"

namespace infini::ops {
namespace {

void CheckParameter(std::string_view name, const Tensor* parameter, const Tensor& input) {
  if (parameter == nullptr) return;
  RequireShape(name, *parameter, {input.size(-1)}, "input", input);
  RequireAnyFloat(name, *parameter);
}

void CheckRows(const Tensor& input, const Tensor* weight) {
  RequireFloat("input", input);
  RequireRankAtLeast("input", input, 1);
  CheckParameter("weight", weight, input);
}

Activation GateActivationNamed(std::string_view activation) {
  Require(activation == "silu" || activation == "sigmoid",
          R"(activation must be "silu" or "sigmoid", got ")", activation, "\"");
  return activation == "silu" ? Activation::kSilu : Activation::kSigmoid;
}

const Tensor* OrNull(const std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; }

}  // namespace

void RmsNorm::Check(const Args& args) {
  CheckRows(args.input, OrNull(args.weight));
  RequireAlike("out", args.out, "input", args.input);
}

void RmsNorm::Lower(const Context& context, const Args& args) {
  const auto eps = static_cast<float>(args.eps);
  Run<NormalizeRows>(context, {args.input, nullptr, OrNull(args.weight), eps, args.out, nullptr,
                               static_cast<float>(args.weight_bias)});
}

INFINI_OPS_DEFINE(RmsNorm, NormalizeRows);

void FusedAddRmsNorm::Check(const Args& args) {
  CheckRows(args.input, OrNull(args.weight));
  RequireAlike("residual", args.residual, "input", args.input);
}

void FusedAddRmsNorm::Lower(const Context& context, const Args& args) {
  Run<NormalizeRows>(
      context, {args.input, &args.residual, OrNull(args.weight), static_cast<float>(args.epsilon),
                args.input, &args.residual, static_cast<float>(args.weight_bias)});
}

INFINI_OPS_DEFINE(FusedAddRmsNorm, NormalizeRows);

void RmsNormGated::Check(const Args& args) {
  CheckRows(args.input, OrNull(args.weight));
  RequireAlike("gate", args.gate, "input", args.input);
  GateActivationNamed(args.activation);
  RequireAlike("out", args.out, "input", args.input);
}

void RmsNormGated::Lower(const Context& context, const Args& args) {
  Run<NormalizeRows>(context, {.input = args.input,
                               .residual = nullptr,
                               .weight = OrNull(args.weight),
                               .eps = static_cast<float>(args.eps),
                               .out = args.out,
                               .gate = &args.gate,
                               .activation = GateActivationNamed(args.activation)});
}

INFINI_OPS_DEFINE(RmsNormGated, Using<NormalizeRows, NormalizeRows::Feature::kGate>);

void LayerNorm::Check(const Args& args) {
  CheckRows(args.input, OrNull(args.weight));
  CheckParameter("bias", OrNull(args.bias), args.input);
  RequireAlike("out", args.out, "input", args.input);
}

void LayerNorm::Lower(const Context& context, const Args& args) {
  Run<NormalizeRows>(context, {.input = args.input,
                               .residual = nullptr,
                               .weight = OrNull(args.weight),
                               .eps = static_cast<float>(args.eps),
                               .out = args.out,
                               .subtracts_mean = true,
                               .bias = OrNull(args.bias)});
}

INFINI_OPS_DEFINE(LayerNorm, Using<NormalizeRows, NormalizeRows::Feature::kMean>);

void RmsNormQuant::Check(const Args& args) {
  CheckRows(args.input, OrNull(args.weight));
  if (args.residual) RequireAlike("residual", *args.residual, "input", args.input);
  RequireShape("out", args.out, args.input.shape(), "input", args.input);
  const auto output = QuantizedOutput::Of(args);
  output.Check();
  output.RequireScalesWithinRows();
}

void RmsNormQuant::Lower(const Context& context, const Args& args) {
  const auto output = QuantizedOutput::Of(args);
  if (args.out.numel() == 0) return output.FillScalesOfNothing(context);
  const Quantization quantization = output.Lowered();
  Run<NormalizeRows>(context, {.input = args.input,
                               .residual = OrNull(args.residual),
                               .weight = OrNull(args.weight),
                               .eps = static_cast<float>(args.eps),
                               .out = args.out,
                               .sum = OrNull(args.residual),
                               .weight_bias = static_cast<float>(args.weight_bias),
                               .quantization = &quantization});
}

INFINI_OPS_DEFINE(RmsNormQuant, Using<NormalizeRows, NormalizeRows::Feature::kQuantizedOut>);

void AddRmsNorm::Forward(const Context& context, const Arguments& arguments) {
  const Tensor input = arguments["input"];
  const Tensor residual = arguments["residual"];
  const Tensor weight = arguments["weight"];
  const std::optional<double> eps = arguments["eps"];
  const Tensor out = arguments["out"];
  const Tensor residual_out = arguments["residual_out"];
  CheckRows(input, &weight);
  RequireAlike("residual", residual, "input", input);
  RequireAlike("out", out, "input", input);
  RequireAlike("residual_out", residual_out, "input", input);
  Run<NormalizeRows>(context, {input, &residual, &weight, static_cast<float>(eps.value_or(1e-6)),
                               out, &residual_out});
}

INFINI_OPS_DEFINE(AddRmsNorm, NormalizeRows);

}  // namespace infini::ops
