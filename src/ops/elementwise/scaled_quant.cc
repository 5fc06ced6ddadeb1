#include "infini/ops/scaled_quant.h"

#include "core/define.h"
#include "ops/quantization.h"
#include "primitives/elementwise/quantize_rows.h"

namespace infini::ops {

void ScaledQuant::Check(const Args& args) {
  RequireFloat("input", args.input);
  RequireRankAtLeast("input", args.input, 1);
  RequireShape("out", args.out, args.input.shape(), "input", args.input);
  QuantizedOutput::Of(args).Check();
}

void ScaledQuant::Lower(const Context& context, const Args& args) {
  const auto output = QuantizedOutput::Of(args);
  if (args.out.numel() == 0) return output.FillScalesOfNothing(context);
  Run<QuantizeRows>(context, {args.input, args.input, nullptr, output.Lowered(), args.out});
}

INFINI_OPS_DEFINE(ScaledQuant, QuantizeRows);

}  // namespace infini::ops
