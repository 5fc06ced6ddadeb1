#include "infini/ops/moe_align_block_size.h"

#include <algorithm>

#include "core/define.h"
#include "primitives/experts/operators.h"

namespace infini::ops {
namespace {

// Positions and their padding are counted in 32 bits.
constexpr std::int64_t kMaxPaddedSize = std::int64_t{1} << 30;

void RequireRoom(std::string_view name, const Tensor& tensor, std::int64_t size) {
  RequireIndices(name, tensor);
  Require(tensor.ndim() == 1 && Dim(tensor, 0) >= size, name, " must have shape [", size,
          "] or longer, to have room for any topk_ids, got ", tensor.shape());
}

void CheckIdsOnHost(const ExpertAlignment::Args& args) {
  const experts::Table& map = args.block_map ? args.block_map : args.expert_map;
  for (int position = 0; position < args.size; ++position) {
    const std::int64_t id = args.IdAt(position);
    if (id < 0) continue;
    RequireIndex("topk_ids", id, args.num_experts);
    const std::int64_t mapped = map ? map.Id(id) : id;
    if (mapped >= 0) RequireIndex("expert_map", mapped, args.num_experts);
  }
}

ExpertAlignment::Args AlignmentOf(const MoeAlignBlockSize::Args& args) {
  using experts::Table;
  return {.ids = Table(args.topk_ids),
          .expert_map = args.ignore_invalid_experts ? Table(args.expert_map) : Table(),
          .block_map = args.ignore_invalid_experts ? Table() : Table(args.expert_map),
          .sorted = Table(args.sorted_token_ids),
          .block_experts = Table(args.experts_ids),
          .padded_size = Table(args.num_tokens_post_pad),
          .size = static_cast<int>(args.topk_ids.numel()),
          .top_k = static_cast<int>(args.topk_ids.size(1)),
          .num_experts = static_cast<int>(args.num_experts),
          .block_size = static_cast<int>(args.block_size),
          .sorted_size = Dim(args.sorted_token_ids, 0),
          .num_blocks = Dim(args.experts_ids, 0)};
}

}  // namespace

Features FeaturesOf(const MoeAlignBlockSize::Args& args) { return FeaturesOf(AlignmentOf(args)); }

void MoeAlignBlockSize::Check(const Args& args) {
  experts::RequireIds("topk_ids", args.topk_ids);
  RequireRank("topk_ids", args.topk_ids, 2);
  Require(args.num_experts > 0 && args.num_experts <= experts::kMaxExperts,
          "num_experts must be in [1, ", experts::kMaxExperts, "], got ", args.num_experts);
  Require(args.block_size > 0 && args.block_size <= kMaxPaddedSize, "block_size must be in [1, ",
          kMaxPaddedSize, "], got ", args.block_size);
  if (args.expert_map) {
    RequireIndices("expert_map", *args.expert_map);
    RequireShape("expert_map", *args.expert_map, {static_cast<Tensor::Size>(args.num_experts)});
  }

  const auto size = static_cast<std::int64_t>(args.topk_ids.numel());
  const std::int64_t padding = std::min(size, args.num_experts) * (args.block_size - 1);
  Require(size <= kMaxPaddedSize - padding, "topk_ids must pad to at most ", kMaxPaddedSize,
          " positions, got shape ", args.topk_ids.shape(), " and block_size ", args.block_size);
  const std::int64_t most_blocks = (size + padding) / args.block_size;
  RequireRoom("sorted_token_ids", args.sorted_token_ids, most_blocks * args.block_size);
  RequireRoom("experts_ids", args.experts_ids, most_blocks);
  RequireIndices("num_tokens_post_pad", args.num_tokens_post_pad);
  RequireShape("num_tokens_post_pad", args.num_tokens_post_pad, {1});
}

void MoeAlignBlockSize::Lower(const Context& context, const Args& args) {
  const ExpertAlignment::Args alignment = AlignmentOf(args);
  if (context.device.type() == Device::Type::kCpu) CheckIdsOnHost(alignment);
  Run<ExpertAlignment>(context, alignment);
}

INFINI_OPS_DEFINE(MoeAlignBlockSize, ExpertAlignment);

}  // namespace infini::ops
