#include "infini/ops/apply_penalties.h"

#include "core/define.h"
#include "ops/sampling/operands.h"
#include "primitives/sampling/penalize_counts.h"

namespace infini::ops {

void ApplyPenalties::Forward(const Context& context, const Arguments& arguments) {
  const Tensor logits = arguments["logits"];
  const std::optional<Tensor> prompt_mask = arguments["prompt_mask"];
  const Tensor counts = arguments["output_counts"];
  RequireRank("logits", logits, 2);
  RankedView<const std::uint8_t, 2> marks;
  if (prompt_mask) {
    RequireDataType("prompt_mask", *prompt_mask, {DataType::kBool});
    RequireShape("prompt_mask", *prompt_mask, logits.shape(), "logits", logits);
    marks = RankedView<const std::uint8_t, 2>(*prompt_mask);
  }
  RequireDataType("output_counts", counts, {DataType::kInt32});
  RequireShape("output_counts", counts, logits.shape(), "logits", logits);
  const auto penalty = [&](std::string_view name) {
    return sampling::FloatColumnOf(name, arguments[name], Dim(logits, 0));
  };
  Run<PenalizeCounts>(context, {.logits = sampling::LogitsOf(logits),
                                .prompt_mask = marks,
                                .counts = RankedView<std::int32_t, 2>(counts),
                                .repetition = penalty("repetition"),
                                .frequency = penalty("frequency"),
                                .presence = penalty("presence"),
                                .last_tokens = sampling::IndicesOf(
                                    "last_tokens", arguments["last_tokens"], "logits", logits)});
}

INFINI_OPS_DEFINE(ApplyPenalties, PenalizeCounts);

}  // namespace infini::ops
