#include "gpu/sampling.cuh"

#include "gpu/nvidia/sm90/cluster_team.cuh"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerMultiprocessor = 2;

// A block's share below which the team's barriers cost more than it saves.
constexpr std::int64_t kSmallestShare = 4096;

// Teams grow until every multiprocessor has a block. Pairs pay for longer, as they pack without
// gaps.
int TeamSize(const Context& context, const Sampling::Args& args) {
  const std::int64_t multiprocessors = FactsOf(context).multiprocessors;
  int size = ClusterTeam::kMaxSize;
  while (size > 2 && args.batch * size > multiprocessors) size /= 2;
  const bool has_top_k = args.k || args.common.k > 0;
  if (has_top_k && args.batch > multiprocessors) size = 1;
  while (size > 1 && args.vocabulary < size * kSmallestShare) size /= 2;
  return size;
}

bool SampleInClusters(const Context& context, const Sampling::Args& args) {
  const int team_size = TeamSize(context, args);
  if (team_size == 1 || args.dtype == DataType::kFloat64) return false;
  const auto kernel = DispatchFloat(args.dtype, [](auto x) {
    return SampleKernel<decltype(x), ClusterTeam, kThreads, kBlocksPerMultiprocessor>;
  });
  LaunchSampler(context, kernel, kThreads, team_size, args);
  return true;
}

INFINI_OPS_GPU_KERNEL(Sampling, SampleInClusters, Level::kSm90);

}  // namespace
}  // namespace infini::ops::gpu
