#include "infini/ops/apply_token_bitmask.h"

#include "core/define.h"
#include "ops/sampling/operands.h"
#include "primitives/sampling/forbid_tokens.h"

namespace infini::ops {

void ApplyTokenBitmask::Forward(const Context& context, const Arguments& arguments) {
  const Tensor logits = arguments["logits"];
  const Tensor bitmask = arguments["bitmask"];
  const std::optional<Tensor> indices = arguments["indices"];
  RequireRank("logits", logits, 2);
  RequireRank("bitmask", bitmask, 2);
  RequireDataType("bitmask", bitmask, {DataType::kInt32});
  Require(indices || bitmask.size(0) <= logits.size(0),
          "without indices, bitmask must have at most ", logits.size(0), " rows to match logits ",
          logits.shape(), ", got shape ", bitmask.shape());
  Run<ForbidTokens>(context,
                    {.logits = sampling::LogitsOf(logits),
                     .bitmask = RankedView<const std::uint32_t, 2>(bitmask),
                     .masks = Dim(bitmask, 0),
                     .words = Dim(bitmask, 1),
                     .indices = sampling::IndicesOf("indices", indices, "bitmask", bitmask)});
}

INFINI_OPS_DEFINE(ApplyTokenBitmask, ForbidTokens);

}  // namespace infini::ops
