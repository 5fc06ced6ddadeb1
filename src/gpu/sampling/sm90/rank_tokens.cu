#include "gpu/sampling/rank_tokens.cuh"

#include "gpu/base/sm90/cluster.cuh"
#include "gpu/sampling/sm90/cluster_size.h"

namespace infini::ops::gpu {
namespace {

bool RankInClusters(const Context& context, const RankTokens::Args& args) {
  int size = ClusterSizeForRereading(context, args.logits);
  if (size == 1) return false;
  // Here the barriers cost more than the cache saves: on an H200, pairs rank 64 rows 1.6 times as
  // fast as clusters of 8.
  while (size > 2 && args.logits.rows * size > FactsOf(context).multiprocessors) size /= 2;
  DispatchFloat(args.logits.dtype, [&](auto x) {
    LaunchRankTokens<decltype(x), HardwareCluster>(context, args, size);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(RankTokens, RankInClusters, Level::kSm90, kRanking);

}  // namespace
}  // namespace infini::ops::gpu
