#include "gpu/sampling/filtered_softmax.cuh"

#include "gpu/base/sm90/cluster.cuh"
#include "gpu/sampling/sm90/cluster_size.h"

namespace infini::ops::gpu {
namespace {

bool WriteDistributionsInClusters(const Context& context, const FilteredSoftmax::Args& args) {
  const int size = ClusterSizeForRereading(context, args.logits);
  if (size == 1) return false;
  DispatchFloat(args.logits.dtype, [&](auto x) {
    LaunchFilteredSoftmax<decltype(x), HardwareCluster>(context, args, size);
  });
  return true;
}

INFINI_OPS_GPU_KERNEL(FilteredSoftmax, WriteDistributionsInClusters, Level::kSm90,
                      sampling::kFilters);

}  // namespace
}  // namespace infini::ops::gpu
