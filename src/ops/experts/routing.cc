#include "core/define.h"
#include "infini/ops/grouped_topk.h"
#include "infini/ops/topk_sigmoid.h"
#include "infini/ops/topk_softmax.h"
#include "infini/ops/topksoftmax_infinilm.h"
#include "primitives/experts/operators.h"

namespace infini::ops {
namespace {

using experts::Scoring;
using experts::Table;

void CheckRouting(Named logits, Named weights, Named ids) {
  RequireFloat(logits.name, logits.tensor);
  RequireRank(logits.name, logits.tensor, 2);
  Require(Dim(logits.tensor, 1) <= experts::kMaxExperts, logits.name, " must have at most ",
          experts::kMaxExperts, " experts, got shape ", logits.tensor.shape());
  RequireDataType(weights.name, weights.tensor, {DataType::kFloat32});
  Require(weights.tensor.ndim() == 2 && weights.tensor.size(0) == logits.tensor.size(0) &&
              weights.tensor.size(1) <= logits.tensor.size(1),
          weights.name, " must have shape [T, K] with K <= E to match ", logits.name, " ",
          logits.tensor.shape(), ", got ", weights.tensor.shape());
  experts::RequireIds(ids.name, ids.tensor);
  RequireShape(ids.name, ids.tensor, weights.tensor.shape(), weights.name, weights.tensor);
}

void CheckBias(Named bias, Named logits) {
  RequireFloat(bias.name, bias.tensor);
  RequireShape(bias.name, bias.tensor, {logits.tensor.size(1)}, logits.name, logits.tensor);
}

void CheckTopK(std::int64_t topk, Named weights) {
  Require(topk == Dim(weights.tensor, 1), "topk must be ", weights.tensor.size(1), " to match ",
          weights.name, " ", weights.tensor.shape(), ", got ", topk);
}

// What `topk_softmax` and `topk_sigmoid` have in common.
template <typename Args>
void CheckGating(const Args& args, Named ids) {
  CheckRouting({"gating_output", args.gating_output}, {"topk_weights", args.topk_weights}, ids);
  if (args.is_padding) {
    RequireDataType("is_padding", *args.is_padding, {DataType::kBool});
    RequireShape("is_padding", *args.is_padding, {args.gating_output.size(0)}, "gating_output",
                 args.gating_output);
  }
  const Tensor& sources = args.token_expert_indices;
  RequireIndices("token_expert_indices", sources);
  RequireShape("token_expert_indices", sources, args.topk_weights.shape(), "topk_weights",
               args.topk_weights);
  Require(sources.dtype() == DataType::kInt64 || sources.numel() <= INT32_MAX,
          "token_expert_indices must be int64 to count to ", sources.numel(), ", got ", sources);
}

ExpertRouting::Args Describe(const Tensor& logits, const Tensor& weights, const Tensor& ids,
                             Scoring scoring, bool renormalize) {
  return {.logits = Table(logits),
          .weights = Table(weights),
          .ids = Table(ids),
          .num_tokens = Dim(logits, 0),
          .num_experts = static_cast<int>(logits.size(1)),
          .top_k = static_cast<int>(weights.size(1)),
          .scoring = scoring,
          .renormalize = renormalize};
}

template <typename Args>
ExpertRouting::Args DescribeGating(const Args& args, const std::optional<Tensor>& bias,
                                   const Tensor& ids, Scoring scoring) {
  ExpertRouting::Args routing =
      Describe(args.gating_output, args.topk_weights, ids, scoring, args.renormalize);
  routing.sources = Table(args.token_expert_indices);
  routing.bias = Table(bias);
  routing.is_padding = Table(args.is_padding);
  return routing;
}

ExpertRouting::Args RoutingOf(const TopkSoftmax::Args& args) {
  return DescribeGating(args, args.bias, args.topk_indices, Scoring::kSoftmax);
}

ExpertRouting::Args RoutingOf(const TopkSigmoid::Args& args) {
  ExpertRouting::Args routing =
      DescribeGating(args, args.e_score_correction_bias, args.topk_ids, Scoring::kSigmoid);
  routing.factor = static_cast<float>(args.routed_scaling_factor);
  return routing;
}

ExpertRouting::Args RoutingOf(const GroupedTopk::Args& args) {
  ExpertRouting::Args routing =
      Describe(args.scores, args.topk_values, args.topk_indices,
               args.scoring_func == 0 ? Scoring::kAsGiven : Scoring::kSigmoid, args.renormalize);
  routing.bias = Table(args.bias);
  routing.factor = static_cast<float>(args.routed_scaling_factor);
  routing.num_groups = static_cast<int>(args.num_expert_group);
  routing.kept_groups = static_cast<int>(args.topk_group);
  routing.skips_non_finite = true;
  return routing;
}

void Route(const Context& context, const ExpertRouting::Args& args) {
  if (args.num_tokens > 0 && args.top_k > 0) Run<ExpertRouting>(context, args);
}

}  // namespace

Features FeaturesOf(const ExpertRouting::Args& args) {
  using Feature = ExpertRouting::Feature;
  Features features(args.logits.dtype, args.weights.dtype, args.ids.dtype,
                    args.sources.FeaturesIfPresent(Feature::kSources),
                    args.bias.FeaturesIfPresent(Feature::kBias));
  switch (args.scoring) {
    case Scoring::kAsGiven:
      break;
    case Scoring::kSigmoid:
      features.Add(Feature::kSigmoid);
      break;
    case Scoring::kSoftmax:
      features.Add(Feature::kSoftmax);
      break;
  }
  return features.AddIf(args.renormalize, Feature::kRenormalize)
      .AddIf(args.is_padding.present, Feature::kPadding)
      .AddIf(args.factor != 1, Feature::kFactor)
      .AddIf(args.num_groups != 1, Feature::kGroups)
      .AddIf(args.skips_non_finite, Feature::kSkipsNonFinite);
}

Features FeaturesOf(const TopkSoftmax::Args& args) { return FeaturesOf(RoutingOf(args)); }
Features FeaturesOf(const TopkSigmoid::Args& args) { return FeaturesOf(RoutingOf(args)); }
Features FeaturesOf(const GroupedTopk::Args& args) { return FeaturesOf(RoutingOf(args)); }

void TopkSoftmax::Check(const Args& args) {
  CheckGating(args, {"topk_indices", args.topk_indices});
  if (args.bias) CheckBias({"bias", *args.bias}, {"gating_output", args.gating_output});
}

void TopkSoftmax::Lower(const Context& context, const Args& args) {
  Route(context, RoutingOf(args));
}

INFINI_OPS_DEFINE(TopkSoftmax, ExpertRouting);

void TopkSigmoid::Check(const Args& args) {
  CheckGating(args, {"topk_ids", args.topk_ids});
  if (!args.e_score_correction_bias) return;
  CheckBias({"e_score_correction_bias", *args.e_score_correction_bias},
            {"gating_output", args.gating_output});
}

void TopkSigmoid::Lower(const Context& context, const Args& args) {
  Route(context, RoutingOf(args));
}

INFINI_OPS_DEFINE(TopkSigmoid, ExpertRouting);

void GroupedTopk::Check(const Args& args) {
  CheckRouting({"scores", args.scores}, {"topk_values", args.topk_values},
               {"topk_indices", args.topk_indices});
  CheckBias({"bias", args.bias}, {"scores", args.scores});
  CheckTopK(args.topk, {"topk_values", args.topk_values});
  const std::int64_t num_experts = Dim(args.scores, 1);
  Require(args.num_expert_group > 0 && num_experts % args.num_expert_group == 0,
          "num_expert_group must divide the ", num_experts, " experts of scores, got ",
          args.num_expert_group);
  Require(args.topk_group > 0 && args.topk_group <= args.num_expert_group,
          "topk_group must be in [1, ", args.num_expert_group, "], got ", args.topk_group);
  const std::int64_t eligible = num_experts / args.num_expert_group * args.topk_group;
  Require(args.topk <= eligible, "topk must be at most the ", eligible,
          " experts of topk_group groups, got ", args.topk);
  Require(args.scoring_func == 0 || args.scoring_func == 1,
          "scoring_func must be 0 (as given) or 1 (sigmoid), got ", args.scoring_func);
}

void GroupedTopk::Lower(const Context& context, const Args& args) {
  Route(context, RoutingOf(args));
}

INFINI_OPS_DEFINE(GroupedTopk, ExpertRouting);

void TopksoftmaxInfinilm::Forward(const Context& context, const Arguments& arguments) {
  const Tensor input = arguments["input"];
  const Tensor values = arguments["values"];
  const Tensor indices = arguments["indices"];
  CheckRouting({"input", input}, {"values", values}, {"indices", indices});
  CheckTopK(arguments["topk"], {"values", values});
  Route(context, Describe(input, values, indices, Scoring::kSoftmax, arguments["norm"]));
}

INFINI_OPS_DEFINE(TopksoftmaxInfinilm, ExpertRouting);

}  // namespace infini::ops
