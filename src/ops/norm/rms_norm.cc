#include "infini/ops/rms_norm.h"

#include "core/define.h"
#include "infini/ops/add_rms_norm.h"
#include "infini/ops/fused_add_rms_norm.h"
#include "primitives/norm/normalize_rows.h"

namespace infini::ops {
namespace {

void CheckRows(const Tensor& input, const Tensor* weight) {
  RequireFloat("input", input);
  RequireRankAtLeast("input", input, 1);
  if (weight == nullptr) return;
  RequireShape("weight", *weight, {input.size(-1)}, "input", input);
  RequireSameDataType("weight", *weight, "input", input);
}

}  // namespace

void RmsNorm::Check(const Args& args) {
  CheckRows(args.input, &args.weight);
  RequireAlike("out", args.out, "input", args.input);
}

void RmsNorm::Lower(const Context& context, const Args& args) {
  const auto eps = static_cast<float>(args.eps);
  Run<NormalizeRows>(context, {args.input, nullptr, &args.weight, eps, args.out, nullptr});
}

INFINI_OPS_DEFINE(RmsNorm, NormalizeRows);

void FusedAddRmsNorm::Check(const Args& args) {
  CheckRows(args.input, args.weight ? &*args.weight : nullptr);
  RequireAlike("residual", args.residual, "input", args.input);
}

void FusedAddRmsNorm::Lower(const Context& context, const Args& args) {
  Run<NormalizeRows>(context, {args.input, &args.residual, args.weight ? &*args.weight : nullptr,
                               static_cast<float>(args.epsilon), args.input, &args.residual});
}

INFINI_OPS_DEFINE(FusedAddRmsNorm, NormalizeRows);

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
