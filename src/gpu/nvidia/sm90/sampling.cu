#include "gpu/sampling.cuh"

#include "gpu/nvidia/sm90/cluster_team.cuh"

namespace infini::ops::gpu {
namespace {

// A block's share below which the team's barriers cost more than it saves.
constexpr std::int64_t kSmallestShare = 4096;

template <int kThreads>
void LaunchInClusters(const Context& context, const Sampling::Args& args, int team_size) {
  const auto kernel = DispatchFloat(args.dtype, [](auto x) {
    return SampleKernel<decltype(x), ClusterTeam, kThreads, kMaxBlockThreads / kThreads>;
  });
  LaunchSampler(context, kernel, kThreads, team_size, args);
}

// The shape of the launch changes no result, so it can follow the batch. On Hopper, teams pay
// until every multiprocessor has a block. Pairs pay for longer, since they pack without gaps.
bool SampleInClusters(const Context& context, const Sampling::Args& args) {
  const std::int64_t multiprocessors = FactsOf(context).multiprocessors;
  const bool has_top_k = args.k || args.common.k > 0;
  int size = ClusterTeam::kMaxSize;
  while (size > 2 && args.batch * size > multiprocessors) size /= 2;
  while (size > 1 && args.vocabulary < size * kSmallestShare) size /= 2;
  if (size == 1 || args.dtype == DataType::kFloat64) return false;
  if (has_top_k && args.batch > multiprocessors) return false;

  // Top-p alone has work for twice the threads, where a block has its multiprocessor to itself.
  if (!has_top_k && size == 2 && args.batch * size <= multiprocessors) {
    LaunchInClusters<1024>(context, args, size);
  } else {
    LaunchInClusters<512>(context, args, size);
  }
  return true;
}

INFINI_OPS_GPU_KERNEL(Sampling, SampleInClusters, Level::kSm90);

}  // namespace
}  // namespace infini::ops::gpu
