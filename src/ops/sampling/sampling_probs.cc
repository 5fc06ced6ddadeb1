#include "infini/ops/sampling_probs.h"

#include "core/define.h"
#include "ops/sampling/operands.h"
#include "primitives/sampling/filtered_softmax.h"

namespace infini::ops {

void SamplingProbs::Forward(const Context& context, const Arguments& arguments) {
  const Tensor logits = arguments["logits"];
  const Tensor out = arguments["out"];
  RequireRank("logits", logits, 2);
  const std::int64_t batch = Dim(logits, 0);
  const sampling::Logits rows = sampling::LogitsToSearch(logits, batch);
  const sampling::Filters filters = sampling::FiltersOf(arguments, batch);
  RequireDataType("out", out, {DataType::kFloat32});
  RequireShape("out", out, logits.shape(), "logits", logits);
  Run<FilteredSoftmax>(context, {rows, filters, RankedView<float, 2>(out)});
}

INFINI_OPS_DEFINE(SamplingProbs, FilteredSoftmax);

}  // namespace infini::ops
