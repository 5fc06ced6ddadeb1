#include "gpu/softmax/softmax.cuh"

#include "gpu/base/sm90/cluster_team.cuh"

namespace infini::ops::gpu {
namespace {

// Two such blocks share a multiprocessor, so that one loads while the other stores.
constexpr int kPreferredThreads = 512;

bool SoftmaxInClusters(const Context& context, const RowSoftmax::Args& args) {
  const std::int64_t needed = CeilDiv<std::int64_t>(args.width, kWideShare);
  if (args.dtype == DataType::kFloat64 || needed <= kPreferredThreads ||
      needed > ClusterTeam::kMaxSize * kMaxBlockThreads) {
    return false;
  }
  int blocks = 2;
  while (blocks < ClusterTeam::kMaxSize && blocks * kPreferredThreads < needed) blocks *= 2;
  const int threads = RoundUp(CeilDiv(static_cast<int>(needed), blocks), kWarpSize);
  LaunchSoftmaxInRegisters<kWideShare, true, ClusterTeam>(
      context, args, {GridFor(args.rows.count) * blocks, threads, 0, blocks});
  return true;
}

INFINI_OPS_GPU_KERNEL(RowSoftmax, SoftmaxInClusters, Level::kSm90, Features());

}  // namespace
}  // namespace infini::ops::gpu
