#include "gpu/sampling/rank_tokens.cuh"

namespace infini::ops::gpu {
namespace {

bool RankInBlocks(const Context& context, const RankTokens::Args& args) {
  sampling::DispatchAnyFloat(args.logits.dtype, [&](auto x) {
    LaunchRankTokens<decltype(x), SingleBlock>(context, args, 1);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(RankTokens, RankInBlocks, Level::kPortable,
                      Features(kRanking, DataType::kFloat64));

}  // namespace
}  // namespace infini::ops::gpu
