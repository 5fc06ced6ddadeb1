#include "infini/ops/paged_attention_infinilm.h"

#include "core/define.h"
#include "infini/ops/paged_attention_prefill_infinilm.h"
#include "ops/attention/lowering.h"

namespace infini::ops {
namespace {

// Without `query_offsets`, every sequence has one query.
void AttendToPages(const Context& context, const Arguments& arguments,
                   const std::optional<Tensor>& query_offsets) {
  const Tensor q = arguments["q"];
  const Tensor k_cache = arguments["k_cache"];
  const Tensor v_cache = arguments["v_cache"];
  const Tensor block_tables = arguments["block_tables"];
  const Tensor seq_lens = arguments["seq_lens"];
  const double scale = arguments["scale"];
  const Tensor out = arguments["out"];

  RequireFloat("q", q);
  Attention::Args lowered =
      attention::Describe({"q", q}, {"k_cache", k_cache}, {"v_cache", v_cache}, {"out", out},
                          query_offsets ? attention::kRagged : attention::kOneToken,
                          attention::kHeadsThenTokens, scale);
  if (query_offsets) {
    attention::SetRaggedQueries(lowered, {"cum_seq_lens_q", *query_offsets}, lowered.query_tokens);
  }
  attention::SetPages(lowered, {"block_tables", block_tables});
  lowered.key_lengths = attention::IndicesOf({"seq_lens", seq_lens}, lowered.batch);
  attention::SetWindow(lowered, /*causal=*/true, -1, -1);
  attention::SetAlibi(lowered, arguments["alibi_slopes"]);
  attention::RunAttention(context, lowered);
}

}  // namespace

void PagedAttentionInfinilm::Forward(const Context& context, const Arguments& arguments) {
  AttendToPages(context, arguments, std::nullopt);
}

INFINI_OPS_DEFINE(PagedAttentionInfinilm, Attention);

void PagedAttentionPrefillInfinilm::Forward(const Context& context, const Arguments& arguments) {
  const Tensor query_offsets = arguments["cum_seq_lens_q"];
  AttendToPages(context, arguments, query_offsets);
}

INFINI_OPS_DEFINE(PagedAttentionPrefillInfinilm, Attention);

}  // namespace infini::ops
