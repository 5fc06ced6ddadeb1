#include "gpu/elementwise/quantize_segments.cuh"

#include <algorithm>

namespace infini::ops::gpu {
namespace {

template <bool kIsGated, int kHeld>
bool LaunchHolding(const Context& context, const QuantizeRows::Args& args) {
  const std::int64_t vectors = Dim(args.out, -1) / kQuantizedVectorSize;
  if (vectors == 0) return false;
  int threads = ThreadsToHold(vectors, kHeld);
  if (!args.quantization.NeedsWholeRow()) threads = std::min(threads, kWarpSize);
  if (args.quantization.quantizer.granularity == Granularity::kGroup) {
    threads = std::max(threads, kVectorsPerScaleGroup);
  }
  const auto segments_per_row = CeilDiv<std::int64_t>(vectors, threads * kHeld);
  if (segments_per_row > 1 && args.quantization.NeedsWholeRow()) return false;
  return LaunchSegments<kIsGated, kHeld>(context, args, threads, segments_per_row);
}

// Four vectors a thread keep enough loads in flight. A call that cannot fill the GPU is
// quicker with fewer: on an H100, a gate on 64 rows of 14336 takes 3.0 µs by groups, not 4.8.
template <bool kIsGated>
bool LaunchForSize(const Context& context, const QuantizeRows::Args& args) {
  const DeviceFacts& facts = FactsOf(context);
  const auto vectors = static_cast<std::int64_t>(args.out.numel()) / kQuantizedVectorSize;
  if (vectors <= std::int64_t{facts.multiprocessors} * facts.threads_per_multiprocessor) {
    if (LaunchHolding<kIsGated, 1>(context, args)) return true;
    if constexpr (kIsGated) {
      if (LaunchHolding<true, 2>(context, args)) return true;
    }
  }
  return LaunchHolding<kIsGated, 4>(context, args);
}

bool QuantizeInRegisters(const Context& context, const QuantizeRows::Args& args) {
  return args.gate != nullptr ? LaunchForSize<true>(context, args)
                              : LaunchForSize<false>(context, args);
}

INFINI_OPS_GPU_KERNEL(QuantizeRows, QuantizeInRegisters, Level::kPortable,
                      Features(kHalfFloats, kGatedQuantization), /*priority=*/2);

}  // namespace
}  // namespace infini::ops::gpu
