// A few wide rows through a gate, each with one dynamic scale. A cluster owns a row, since one
// multiprocessor is slow over so many activations: on an H100, 14336 take 1.75 µs instead of 2.5.

#include "gpu/base/sm90/cluster.cuh"
#include "gpu/elementwise/quantize_segments.cuh"

namespace infini::ops::gpu {
namespace {

bool QuantizeInClusters(const Context& context, const QuantizeRows::Args& args) {
  if (args.gate == nullptr || !args.quantization.NeedsWholeRow()) return false;
  const DeviceFacts& facts = FactsOf(context);
  const int blocks = facts.largest_cluster;
  const std::int64_t vectors = Dim(args.out, -1) / kQuantizedVectorSize;
  const auto rows = static_cast<std::int64_t>(args.out.numel() / args.out.size(-1));
  if (vectors <= kMaxBlockThreads || vectors > std::int64_t{blocks} * kMaxBlockThreads ||
      rows * blocks > facts.multiprocessors) {
    return false;
  }
  const int threads = ThreadsToHold(vectors, blocks);
  return LaunchSegments<true, 1, HardwareCluster>(context, args, threads, blocks);
}

INFINI_OPS_GPU_KERNEL(QuantizeRows, QuantizeInClusters, Level::kSm90,
                      Features(kHalfFloats, kGatedQuantization));

}  // namespace
}  // namespace infini::ops::gpu
