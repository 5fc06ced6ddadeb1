// The operators that take `[..., 2 d]` to `[..., d]` through a gate.

#include "core/define.h"
#include "infini/ops/act_and_mul.h"
#include "infini/ops/act_and_mul_quant.h"
#include "infini/ops/gelu_and_mul.h"
#include "infini/ops/silu_and_mul.h"
#include "infini/ops/silu_and_mul_infinilm.h"
#include "infini/ops/swiglu.h"
#include "ops/quantization.h"
#include "primitives/elementwise/elementwise.h"
#include "primitives/elementwise/quantize_rows.h"

namespace infini::ops {
namespace {

constexpr Gate kSiluGate{.activation = Activation::kSilu};

void CheckShapes(const Tensor& input, const Tensor& out) {
  RequireFloat("input", input);
  RequireRankAtLeast("input", input, 1);
  Tensor::Shape shape = input.shape();
  Require(shape.back() % 2 == 0, "input must have an even last dimension, got ", shape);
  shape.back() /= 2;
  RequireShape("out", out, shape, "input", input);
}

void CheckGated(const Tensor& input, const Tensor& out) {
  CheckShapes(input, out);
  RequireSameDataType("out", out, "input", input);
}

void RunGate(const Context& context, const Gate& gate, const Tensor& input, const Tensor& out) {
  Run<MapElements>(context,
                   MapElements::Gated(gate, GateValues(gate, input), UpValues(gate, input), out));
}

}  // namespace

void ActAndMul::Check(const Args& args) {
  CheckGated(args.input, args.out);
  GateNamed(args.activation, args.activation_params);
}

void ActAndMul::Lower(const Context& context, const Args& args) {
  RunGate(context, GateNamed(args.activation, args.activation_params), args.input, args.out);
}

INFINI_OPS_DEFINE(ActAndMul, MapElements);

void ActAndMulQuant::Check(const Args& args) {
  CheckShapes(args.input, args.out);
  GateNamed(args.activation, args.activation_params);
  const auto output = QuantizedOutput::Of(args);
  output.Check();
  output.RequireScalesWithinRows();
}

void ActAndMulQuant::Lower(const Context& context, const Args& args) {
  const auto output = QuantizedOutput::Of(args);
  if (args.out.numel() == 0) return output.FillScalesOfNothing(context);
  const Gate gate = GateNamed(args.activation, args.activation_params);
  Run<QuantizeRows>(context, {GateValues(gate, args.input), UpValues(gate, args.input), &gate,
                              output.Lowered(), args.out});
}

INFINI_OPS_DEFINE(ActAndMulQuant, QuantizeRows);

void GeluAndMul::Check(const Args& args) {
  CheckGated(args.input, args.out);
  GeluNamed(args.approximate);
}

void GeluAndMul::Lower(const Context& context, const Args& args) {
  RunGate(context, {.activation = GeluNamed(args.approximate)}, args.input, args.out);
}

INFINI_OPS_DEFINE(GeluAndMul, MapElements);

void SiluAndMul::Check(const Args& args) { CheckGated(args.input, args.out); }

void SiluAndMul::Lower(const Context& context, const Args& args) {
  RunGate(context, kSiluGate, args.input, args.out);
}

INFINI_OPS_DEFINE(SiluAndMul, MapElements);

void Swiglu::Forward(const Context& context, const Arguments& arguments) {
  const Tensor input = arguments["input"];
  const Tensor gate = arguments["gate"];
  const Tensor out = arguments["out"];
  RequireFloat("input", input);
  RequireAlike("gate", gate, "input", input);
  RequireAlike("out", out, "input", input);
  Run<MapElements>(context, MapElements::Gated(kSiluGate, gate, input, out));
}

INFINI_OPS_DEFINE(Swiglu, MapElements);

void SiluAndMulInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Run<SiluAndMul>(context, arguments.As<SiluAndMul>());
}

INFINI_OPS_DEFINE(SiluAndMulInfinilm, SiluAndMul);

}  // namespace infini::ops
