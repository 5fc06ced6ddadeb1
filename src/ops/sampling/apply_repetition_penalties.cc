#include "infini/ops/apply_repetition_penalties.h"

#include "core/define.h"
#include "primitives/sampling/penalize_repeats.h"

namespace infini::ops {
namespace {

void RequireMask(std::string_view name, const Tensor& mask, const Tensor& logits) {
  RequireDataType(name, mask, {DataType::kBool});
  RequireShape(name, mask, logits.shape(), "logits", logits);
}

}  // namespace

void ApplyRepetitionPenalties::Forward(const Context& context, const Arguments& arguments) {
  const Tensor logits = arguments["logits"];
  const Tensor prompt_mask = arguments["prompt_mask"];
  const Tensor output_mask = arguments["output_mask"];
  const Tensor penalties = arguments["repetition_penalties"];
  const std::optional<Tensor> last_tokens = arguments["last_tokens"];
  RequireFloat("logits", logits);
  RequireRank("logits", logits, 2);
  RequireMask("prompt_mask", prompt_mask, logits);
  RequireMask("output_mask", output_mask, logits);
  RequireFloat("repetition_penalties", penalties);
  RequireShape("repetition_penalties", penalties, {logits.size(0)}, "logits", logits);
  if (last_tokens) {
    RequireIndices("last_tokens", *last_tokens);
    RequireShape("last_tokens", *last_tokens, {logits.size(0)}, "logits", logits);
  }
  Run<PenalizeRepeats>(context,
                       {.batch = Dim(logits, 0),
                        .vocabulary = Dim(logits, 1),
                        .dtype = logits.dtype(),
                        .penalty_dtype = penalties.dtype(),
                        .logits = RankedView<void, 2>(logits),
                        .prompt_mask = RankedView<const std::uint8_t, 2>(prompt_mask),
                        .output_mask = RankedView<std::uint8_t, 2>(output_mask),
                        .penalties = RankedView<const void, 1>(penalties),
                        .has_last_tokens = last_tokens.has_value(),
                        .last_tokens = IndexView<1>(last_tokens.value_or(Tensor(nullptr, {0})))});
}

INFINI_OPS_DEFINE(ApplyRepetitionPenalties, PenalizeRepeats);

}  // namespace infini::ops
