// Chooses the shape of the `mma.sync` prefill kernel, and launches it.

#include <algorithm>

#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/prefill/kernel.cuh"
#include "gpu/attention/sm80/tile/accepts.h"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"

namespace infini::ops::gpu::prefill {
namespace {

// Heads are padded with zeros to `kDim`. A warp takes as many queries as it has registers for.
template <int kPaddedDim, int kWarpCount, int kKeys>
struct MmaShape {
  static constexpr int kDim = kPaddedDim;
  static constexpr int kWarps = kWarpCount;
  static constexpr int kBlockKeys = kKeys;
  static constexpr int kWarpQueries = kDim <= 128 ? 32 : 16;
  static constexpr int kBlocksPerSm = 8 / kWarps;
};

// Declines if the heads are too wide for the shape, or the shape too large for the device.
template <typename T, bool kPlain, typename Shape>
bool LaunchMma(const Context& context, const Attention::Args& args) {
  if (std::max(args.head_dim, args.value_dim) > Shape::kDim ||
      sizeof(MmaShared<T, Shape>) > FactsOf(context).shared_bytes_per_block) {
    return false;
  }
  const auto schedule = Schedule<Shape::kWarpQueries>::Plan(args, Shape::kWarps);
  if (!schedule) return false;

  // Every block reads all the offsets of a ragged batch, 32 at a time, so a long one gets few.
  constexpr int kLongBatch = 256;
  int blocks = schedule->max_tiles();
  if (args.query_offsets && args.batch > kLongBatch) {
    blocks = std::min(blocks, 4 * Shape::kBlocksPerSm * FactsOf(context).multiprocessors);
  }
  const ZeroedCounters counters(context, CanLeakHiddenNans(args) ? sizeof(NanAlarm) : 0);
  auto* const alarm = counters.data<NanAlarm>();
  Launch(context, MmaPrefillKernel<T, Shape, kPlain>,
         {static_cast<unsigned>(blocks), 32 * Shape::kWarps, sizeof(MmaShared<T, Shape>)},
         {args, *schedule, Temperature::Of(kPlain ? args.scale : 1), IndexGuard(context), alarm});
  if (alarm != nullptr) RedoTilesWithNans(context, args, alarm);
  return true;
}

template <typename T>
bool LaunchMmaForDim(const Context& context, const Attention::Args& args) {
  // Wide heads need 8 warps to a block of keys, or the L2 is the limit (12% slower on an H100).
  if (IsPlain(args) && (LaunchMma<T, true, MmaShape<64, 4, 128>>(context, args) ||
                        LaunchMma<T, true, MmaShape<96, 4, 64>>(context, args) ||
                        LaunchMma<T, true, MmaShape<128, 4, 64>>(context, args) ||
                        LaunchMma<T, true, MmaShape<192, 8, 64>>(context, args) ||
                        LaunchMma<T, true, MmaShape<256, 8, 64>>(context, args))) {
    return true;
  }
  // These fit the 99 KB of shared memory that every GPU since sm_80 offers.
  return LaunchMma<T, false, MmaShape<64, 4, 64>>(context, args) ||
         LaunchMma<T, false, MmaShape<128, 4, 64>>(context, args) ||
         LaunchMma<T, false, MmaShape<256, 4, 48>>(context, args);
}

bool MmaPrefillAttention(const Context& context, const Attention::Args& args) {
  if (!Accepts(args)) return false;
  return DispatchHalfFloat(
      args.dtype, [&](auto zero) { return LaunchMmaForDim<decltype(zero)>(context, args); });
}

INFINI_OPS_GPU_KERNEL(Attention, MmaPrefillAttention, Level::kSm80,
                      Features(kHalfFloats, kFloat8s, attention::kAddressing, attention::kScoring,
                               Attention::Feature::kMask, attention::kFinishing));

}  // namespace
}  // namespace infini::ops::gpu::prefill
