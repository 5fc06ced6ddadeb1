#include "infini/ops/top_logprobs.h"

#include <algorithm>

#include "core/define.h"
#include "ops/sampling/operands.h"
#include "primitives/sampling/rank_tokens.h"

namespace infini::ops {

void TopLogprobs::Forward(const Context& context, const Arguments& arguments) {
  const Tensor logits = arguments["logits"];
  const std::optional<Tensor> token_ids = arguments["token_ids"];
  const Tensor values = arguments["values"];
  const Tensor indices = arguments["indices"];
  RequireRank("logits", logits, 2);
  const sampling::Logits rows = sampling::LogitsToSearch(logits, Dim(logits, 0));
  RequireRank("values", values, 2);
  RequireDataType("values", values, {DataType::kFloat32});
  RequireShape("values", values, {logits.size(0), values.size(1)}, "logits", logits);
  const std::int64_t most = std::min<std::int64_t>(rows.vocabulary, RankTokens::kMostTokens);
  Require(Dim(values, 1) <= most, "values must have at most ", most, " columns for logits ",
          logits.shape(), ", got shape ", values.shape());
  RequireIndices("indices", indices);
  RequireShape("indices", indices, values.shape(), "values", values);

  RankTokens::Args args{.logits = rows,
                        .count = static_cast<int>(Dim(values, 1)),
                        .values = RankedView<float, 2>(values),
                        .indices = sampling::IndexOutput<2>(indices),
                        .token_ids = sampling::IndicesOf("token_ids", token_ids, "logits", logits)};
  const auto require_one_for_each_id = [&](std::string_view name, const Tensor& output) {
    Require(token_ids.has_value(), name, " needs token_ids, got None");
    RequireShape(name, output, {logits.size(0)}, "logits", logits);
  };
  if (const std::optional<Tensor> token_logprobs = arguments["token_logprobs"]) {
    require_one_for_each_id("token_logprobs", *token_logprobs);
    RequireDataType("token_logprobs", *token_logprobs, {DataType::kFloat32});
    args.token_logprobs = RankedView<float, 1>(*token_logprobs);
  }
  if (const std::optional<Tensor> ranks = arguments["ranks"]) {
    require_one_for_each_id("ranks", *ranks);
    RequireIndices("ranks", *ranks);
    args.ranks = sampling::IndexOutput<1>(*ranks);
  }
  Run<RankTokens>(context, args);
}

INFINI_OPS_DEFINE(TopLogprobs, RankTokens);

}  // namespace infini::ops
