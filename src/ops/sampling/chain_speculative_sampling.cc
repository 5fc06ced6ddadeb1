#include "infini/ops/chain_speculative_sampling.h"

#include "core/define.h"
#include "ops/sampling/operands.h"
#include "primitives/sampling/verify_drafts.h"

namespace infini::ops {

void ChainSpeculativeSampling::Forward(const Context& context, const Arguments& arguments) {
  const std::optional<Tensor> draft = arguments["draft_probs"];
  const Tensor ids = arguments["draft_token_ids"];
  const Tensor target = arguments["target_probs"];
  const Tensor out = arguments["out"];
  const Tensor accepted = arguments["num_accepted_tokens"];
  RequireRank("draft_token_ids", ids, 2);
  RequireIndices("draft_token_ids", ids);
  const Tensor::Size batch = ids.size(0);
  const Tensor::Size drafts = ids.size(1);
  RequireRank("target_probs", target, 3);
  RequireDataType("target_probs", target, {DataType::kFloat32});
  RequireShape("target_probs", target, {batch, drafts + 1, target.size(2)}, "draft_token_ids", ids);
  sampling::RequireVocabulary("target_probs", target, Dim(ids, 0));
  if (draft) {
    RequireDataType("draft_probs", *draft, {DataType::kFloat32});
    RequireShape("draft_probs", *draft, {batch, drafts, target.size(2)}, "target_probs", target);
  }
  RequireIndices("out", out);
  RequireShape("out", out, {batch, drafts + 1}, "draft_token_ids", ids);
  RequireIndices("num_accepted_tokens", accepted);
  RequireShape("num_accepted_tokens", accepted, {batch}, "draft_token_ids", ids);

  using Probabilities = RankedView<const float, 3>;
  Run<VerifyDrafts>(
      context, {.batch = Dim(ids, 0),
                .drafts = Dim(ids, 1),
                .vocabulary = Dim(target, 2),
                .unit = VerifyDrafts::UnitFor(Dim(target, 2)),
                .draft = draft ? Probabilities(*draft) : Probabilities(),
                .draft_ids = IndexView<2>(ids),
                .target = Probabilities(target),
                .stream = sampling::StreamOf(arguments["seed"], arguments["offset"], Dim(ids, 0)),
                .out = sampling::IndexOutput<2>(out),
                .accepted = sampling::IndexOutput<1>(accepted)});
}

INFINI_OPS_DEFINE(ChainSpeculativeSampling, VerifyDrafts);

}  // namespace infini::ops
