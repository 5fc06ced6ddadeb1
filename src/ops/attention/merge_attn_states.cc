#include "infini/ops/merge_attn_states.h"

#include "core/define.h"

namespace infini::ops {

void MergeAttnStates::Check(const Args& args) {
  const Tensor& prefix = args.prefix_output;
  RequireFloat("prefix_output", prefix);
  RequireRank("prefix_output", prefix, 3);
  RequireAlike("suffix_output", args.suffix_output, "prefix_output", prefix);
  RequireAlike("out", args.out, "prefix_output", prefix);
  const auto check_lse = [&](std::string_view name, const Tensor& lse) {
    RequireDataType(name, lse, {DataType::kFloat32});
    RequireShape(name, lse, {prefix.size(1), prefix.size(0)}, "prefix_output", prefix);
  };
  check_lse("prefix_lse", args.prefix_lse);
  check_lse("suffix_lse", args.suffix_lse);
  if (args.out_lse) check_lse("out_lse", *args.out_lse);
}

INFINI_OPS_DEFINE(MergeAttnStates);

}  // namespace infini::ops
