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

bool QuantizeInRegisters(const Context& context, const QuantizeRows::Args& args) {
  if (args.gate != nullptr) {
    return LaunchHolding<true, 2>(context, args) || LaunchHolding<true, 4>(context, args);
  }
  return LaunchHolding<false, 4>(context, args);
}

INFINI_OPS_GPU_KERNEL(QuantizeRows, QuantizeInRegisters, Level::kPortable,
                      Features(kHalfFloats, kGatedQuantization), /*priority=*/2);

}  // namespace
}  // namespace infini::ops::gpu
