#include "core/define.h"
#include "infini/ops/gelu.h"
#include "infini/ops/gelu_infinilm.h"
#include "infini/ops/gelutanh_infinilm.h"
#include "infini/ops/relu.h"
#include "infini/ops/relu_infinilm.h"
#include "infini/ops/sigmoid.h"
#include "infini/ops/sigmoid_infinilm.h"
#include "infini/ops/silu.h"
#include "primitives/elementwise/elementwise.h"

namespace infini::ops {
namespace {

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
  GeluNamed(args.approximate);
}

void Gelu::Lower(const Context& context, const Args& args) {
  RunUnary(context, GeluNamed(args.approximate), args.input, args.out);
}

INFINI_OPS_DEFINE(Gelu, MapElements);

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

}  // namespace infini::ops
