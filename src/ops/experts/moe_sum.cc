#include "infini/ops/moe_sum.h"

#include "core/define.h"
#include "primitives/experts/operators.h"

namespace infini::ops {
namespace {

ExpertSum::Args SumOf(const MoeSum::Args& args) {
  const Tensor& input = args.input;
  return {.input = input.data(),
          .output = args.output.data(),
          .dtype = input.dtype(),
          .num_tokens = Dim(input, 0),
          .top_k = Dim(input, 1),
          .width = Dim(input, 2),
          .input_strides = {input.stride(0), input.stride(1), input.stride(2)},
          .output_strides = {args.output.stride(0), args.output.stride(1)},
          .ids = experts::Table(args.topk_ids),
          .expert_map = experts::Table(args.expert_map),
          .map_size = args.expert_map ? Dim(*args.expert_map, 0) : INT64_MAX};
}

}  // namespace

Features FeaturesOf(const MoeSum::Args& args) { return FeaturesOf(SumOf(args)); }

void MoeSum::Check(const Args& args) {
  const Tensor& input = args.input;
  RequireFloat("input", input);
  RequireRank("input", input, 3);
  RequireShape("output", args.output, {input.size(0), input.size(2)}, "input", input);
  RequireSameDataType("output", args.output, "input", input);
  if (args.topk_ids) {
    experts::RequireIds("topk_ids", *args.topk_ids);
    RequireShape("topk_ids", *args.topk_ids, {input.size(0), input.size(1)}, "input", input);
  }
  if (args.expert_map) {
    Require(args.topk_ids.has_value(), "expert_map needs topk_ids, got None");
    RequireIndices("expert_map", *args.expert_map);
    RequireRank("expert_map", *args.expert_map, 1);
  }
}

void MoeSum::Lower(const Context& context, const Args& args) {
  if (args.output.numel() == 0) return;
  const ExpertSum::Args sum = SumOf(args);
  if (args.expert_map && context.device.type() == Device::Type::kCpu) {
    for (std::int64_t token = 0; token < sum.num_tokens; ++token) {
      for (std::int64_t k = 0; k < sum.top_k; ++k) {
        const std::int64_t id = sum.ids.Id(token, k);
        if (id >= 0) RequireIndex("topk_ids", id, sum.map_size);
      }
    }
  }
  Run<ExpertSum>(context, sum);
}

INFINI_OPS_DEFINE(MoeSum, ExpertSum);

}  // namespace infini::ops
