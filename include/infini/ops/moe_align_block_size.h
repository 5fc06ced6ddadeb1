#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Sorts the flat positions of `topk_ids` `[T, K]` by expert, into blocks that each hold one
/// expert.
///
/// Ids pass through `expert_map` `[num_experts]` if it is given; negative ones are dropped, and
/// `num_experts` is at most 4096. `sorted_token_ids` gets the positions, ascending for each expert.
/// Each run is padded to whole blocks, and the tail filled, with `n = T * K`. `experts_ids` gets
/// each block's expert and then -1, and `num_tokens_post_pad` the padded length. The first two must
/// have room for any ids: `(n + min(n, num_experts) * (block_size - 1)) // block_size` blocks.
///
/// Without `ignore_invalid_experts`, positions are sorted by their ids as given, and `expert_map`
/// applies only to `experts_ids`, where -1 then also marks the blocks of an expert that is absent.
///
/// Matches vLLM's kernel `moe_align_block_size`. Its Python function of that name has
/// `ignore_invalid_experts` off by default.
struct MoeAlignBlockSize : Operator<MoeAlignBlockSize> {
  static constexpr std::string_view kSchemas[] = {
      "moe_align_block_size(Tensor topk_ids, Tensor? expert_map, int num_experts, int block_size, "
      "Tensor(a!) sorted_token_ids, Tensor(b!) experts_ids, Tensor(c!) num_tokens_post_pad, "
      "bool ignore_invalid_experts=True) -> ()"};

  struct Args {
    Tensor topk_ids;
    std::optional<Tensor> expert_map;
    std::int64_t num_experts;
    std::int64_t block_size;
    Tensor sorted_token_ids;
    Tensor experts_ids;
    Tensor num_tokens_post_pad;
    bool ignore_invalid_experts = true;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
