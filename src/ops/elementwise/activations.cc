#include "core/define.h"
#include "infini/ops/gelu.h"
#include "infini/ops/gelu_infinilm.h"
#include "infini/ops/gelutanh_infinilm.h"
#include "infini/ops/relu.h"
#include "infini/ops/relu_infinilm.h"
#include "infini/ops/sigmoid.h"
#include "infini/ops/sigmoid_infinilm.h"
#include "infini/ops/silu.h"
#include "infini/ops/silu_and_mul.h"
#include "infini/ops/silu_and_mul_infinilm.h"
#include "infini/ops/swiglu.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops {
namespace {

constexpr Gate kSiluGate{.activation = Activation::kSilu};

void CheckUnary(const Tensor& input, const Tensor& out) {
  RequireAnyFloat("input", input);
  RequireAlike("out", out, "input", input);
}

void RunUnary(const Context& context, Activation activation, const Tensor& input,
              const Tensor& out) {
  Run<MapElements>(context, MapElements::Activated(activation, input, out));
}

}  // namespace

void Relu::Check(const Args& args) {
  RequireRealNumbers("input", args.input);
  RequireAlike("out", args.out, "input", args.input);
}

void Relu::Lower(const Context& context, const Args& args) {
  if (IsInteger(args.out.dtype()) && !IsSignedInteger(args.out.dtype())) {
    return Run<ConvertElements>(context, {args.input, args.out});
  }
  RunUnary(context, Activation::kRelu, args.input, args.out);
}

INFINI_OPS_DEFINE(Relu, MapElements, ConvertElements);

void Silu::Check(const Args& args) { CheckUnary(args.input, args.out); }

void Silu::Lower(const Context& context, const Args& args) {
  RunUnary(context, Activation::kSilu, args.input, args.out);
}

INFINI_OPS_DEFINE(Silu, MapElements);

void Sigmoid::Check(const Args& args) { CheckUnary(args.input, args.out); }

void Sigmoid::Lower(const Context& context, const Args& args) {
  RunUnary(context, Activation::kSigmoid, args.input, args.out);
}

INFINI_OPS_DEFINE(Sigmoid, MapElements);

void Gelu::Check(const Args& args) {
  CheckUnary(args.input, args.out);
  Require(args.approximate == "none" || args.approximate == "tanh",
          "approximate must be 'none' or 'tanh', got '", args.approximate, "'");
}

void Gelu::Lower(const Context& context, const Args& args) {
  RunUnary(context, args.approximate == "tanh" ? Activation::kGeluTanh : Activation::kGelu,
           args.input, args.out);
}

INFINI_OPS_DEFINE(Gelu, MapElements);

void SiluAndMul::Check(const Args& args) {
  RequireFloat("input", args.input);
  RequireRankAtLeast("input", args.input, 1);
  Tensor::Shape shape = args.input.shape();
  Require(shape.back() % 2 == 0, "input must have an even last dimension, got ", shape);
  shape.back() /= 2;
  RequireShape("out", args.out, shape, "input", args.input);
  RequireSameDataType("out", args.out, "input", args.input);
}

void SiluAndMul::Lower(const Context& context, const Args& args) {
  Run<MapElements>(context, MapElements::Gated(kSiluGate, GateValues(kSiluGate, args.input),
                                               UpValues(kSiluGate, args.input), args.out));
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

void ReluInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Run<Relu>(context, arguments.As<Relu>());
}

INFINI_OPS_DEFINE(ReluInfinilm, Relu);

void SigmoidInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Run<Sigmoid>(context, arguments.As<Sigmoid>());
}

INFINI_OPS_DEFINE(SigmoidInfinilm, Sigmoid);

void GeluInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Run<Gelu>(context, arguments.As<Gelu>());
}

INFINI_OPS_DEFINE(GeluInfinilm, Gelu);

void GelutanhInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Run<Gelu>(context, {arguments["input"], "tanh", arguments["out"]});
}

INFINI_OPS_DEFINE(GelutanhInfinilm, Gelu);

void SiluAndMulInfinilm::Forward(const Context& context, const Arguments& arguments) {
  Run<SiluAndMul>(context, arguments.As<SiluAndMul>());
}

INFINI_OPS_DEFINE(SiluAndMulInfinilm, SiluAndMul);

}  // namespace infini::ops
