#include "gpu/softmax/softmax.cuh"

#include "gpu/base/sm90/cluster.cuh"

namespace infini::ops::gpu {
namespace {

// Two such blocks share a multiprocessor, so that one loads while the other stores.
constexpr int kPreferredThreads = 512;

bool SoftmaxInClusters(const Context& context, const RowSoftmax::Args& args) {
  const int most_blocks = FactsOf(context).largest_cluster;
  const std::int64_t needed = CeilDiv<std::int64_t>(args.width, kWideShare);
  if (needed <= kPreferredThreads || needed > most_blocks * kMaxBlockThreads) {
    return false;
  }
  int blocks = 2;
  while (blocks < most_blocks && blocks * kPreferredThreads < needed) blocks *= 2;
  const int threads = RoundUp(CeilDiv(static_cast<int>(needed), blocks), kWarpSize);
  LaunchSoftmaxInRegisters<kWideShare, true, HardwareCluster>(
      context, args, {GridFor(args.rows.count) * blocks, threads, 0, blocks});
  return true;
}

INFINI_OPS_GPU_KERNEL(RowSoftmax, SoftmaxInClusters, Level::kSm90,
                      Features(kFloats, kScaleAndCausal));

}  // namespace
}  // namespace infini::ops::gpu
