#include "gpu/sampling/sampling.cuh"

#include "gpu/base/sm90/cluster.cuh"
#include "gpu/sampling/sm90/cluster_size.h"

namespace infini::ops::gpu {
namespace {

// A block's share above which the barriers no longer count, and a cluster takes all the threads it
// can.
constexpr std::int64_t kLongShare = 1 << 17;

// The shape of the launch changes no result, so it can follow the batch.
bool SampleInClusters(const Context& context, const Sampling::Args& args) {
  const std::int64_t multiprocessors = FactsOf(context).multiprocessors;
  for (int size = FactsOf(context).largest_cluster; size > 2; size /= 2) {
    if (args.logits.vocabulary >= size * kLongShare) {
      LaunchSampler<HardwareCluster, 1024>(context, args, size);
      return true;
    }
    // On an H100, large clusters pay until half the multiprocessors have a block.
    if (2 * args.batch * size <= multiprocessors &&
        args.logits.vocabulary >= size * kSmallestShare) {
      LaunchSampler<HardwareCluster, 512>(context, args, size);
      return true;
    }
  }
  // A top-k is too little work for a pair. Top-p takes one while there is room, or for its tags.
  const bool has_room =
      2 * args.batch <= multiprocessors && args.logits.vocabulary >= 2 * kSmallestShare;
  const bool needs_pair =
      TagBytesFor(context, args, 1, 1024) == 0 && TagBytesFor(context, args, 2, 1024) != 0;
  if (args.filters.HasTopK() || !(has_room || needs_pair)) return false;
  LaunchSampler<HardwareCluster, 1024>(context, args, 2);
  return true;
}

INFINI_OPS_GPU_KERNEL(Sampling, SampleInClusters, Level::kSm90, kTopKTopPSampling);

}  // namespace
}  // namespace infini::ops::gpu
