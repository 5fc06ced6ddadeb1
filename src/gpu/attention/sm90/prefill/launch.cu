// Chooses the shape of the Hopper prefill kernel, and launches it.

#include <algorithm>

#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/decode/accepts.h"
#include "gpu/attention/sm80/tile/accepts.h"
#include "gpu/attention/sm90/prefill/kernel.cuh"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"

namespace infini::ops::gpu::prefill {
namespace {

// Heads are padded with zeros to these sizes. The shapes are the fastest measured on an H100.

// The softmax outweighs the products here, and a third consumer hides it: 20% faster than two.
struct Shape64 {
  static constexpr int kHeadDim = 64, kValueDim = 64;
  static constexpr int kConsumers = 3, kBlockKeys = 128, kStages = 4;
  static constexpr bool kQueriesInRegisters = false;
};

// Queries in registers free their buffer for the next tile's: 7% faster at 1024 causal tokens.
struct Shape128 {
  static constexpr int kHeadDim = 128, kValueDim = 128;
  static constexpr int kConsumers = 2, kBlockKeys = 128, kStages = 3;
  static constexpr bool kQueriesInRegisters = true;
};

// Multi-head latent attention, whose keys carry 64 more dimensions for their position.
struct Shape192 {
  static constexpr int kHeadDim = 192, kValueDim = 128;
  static constexpr int kConsumers = 2, kBlockKeys = 128, kStages = 2;
  static constexpr bool kQueriesInRegisters = false;
};

struct Shape256 {
  static constexpr int kHeadDim = 256, kValueDim = 256;
  static constexpr int kConsumers = 2, kBlockKeys = 80, kStages = 2;
  static constexpr bool kQueriesInRegisters = false;
};

struct Counters {
  TicketCounters tickets;
  NanAlarm alarm;
};

template <typename Shape, bool kScored>
bool LaunchHopper(const Context& context, const Attention::Args& args) {
  static_assert(sizeof(HopperShared<Shape>) <= 227 * 1024);
  // Two blocks halve each other's copies, which pages need. Without grouped heads they also double
  // the positions in a tile, and with them the masked part of a causal one.
  const int cluster_size = args.group_size() > 1 || args.block_table ? 2 : 1;
  HopperParams params{IndexGuard(context)};
  if (!PlanHopper<Shape>(args, cluster_size, params)) return false;

  const int tiles = params.schedule.max_tiles();
  const int clusters = std::min(tiles, FactsOf(context).multiprocessors / cluster_size);
  const bool draws_tiles = clusters < tiles, can_leak = CanLeakHiddenNans(args);
  const ZeroedCounters counters(context, draws_tiles || can_leak ? sizeof(Counters) : 0);
  if (draws_tiles) params.tickets = &counters.data<Counters>()->tickets;
  if (can_leak) params.alarm = &counters.data<Counters>()->alarm;
  const auto kernel = DispatchHalfFloat(
      args.dtype, [](auto zero) { return HopperPrefillKernel<decltype(zero), Shape, kScored>; });
  Launch(context, kernel,
         {static_cast<unsigned>(clusters * cluster_size), kHopperThreads<Shape>,
          sizeof(HopperShared<Shape>), static_cast<unsigned>(cluster_size)},
         params);
  if (can_leak) RedoTilesWithNans(context, args, params.alarm);
  return true;
}

template <bool kScored>
bool LaunchHopperForDim(const Context& context, const Attention::Args& args) {
  if (!Accepts(args) || DecodeAccepts(args)) return false;
  const int dim = std::max(args.head_dim, args.value_dim);
  if (dim <= 64) return LaunchHopper<Shape64, kScored>(context, args);
  if (dim <= 128) return LaunchHopper<Shape128, kScored>(context, args);
  if (dim <= 192 && args.value_dim <= 128) return LaunchHopper<Shape192, kScored>(context, args);
  return LaunchHopper<Shape256, kScored>(context, args);
}

bool HopperPrefillAttention(const Context& context, const Attention::Args& args) {
  return IsPlain(args) && LaunchHopperForDim<false>(context, args);
}

bool HopperScoredPrefillAttention(const Context& context, const Attention::Args& args) {
  return LaunchHopperForDim<true>(context, args);
}

INFINI_OPS_GPU_KERNEL(Attention, HopperPrefillAttention, Level::kSm90,
                      Features(kHalfFloats, attention::kAddressing, Attention::Feature::kLogSumExp),
                      /*priority=*/1);
INFINI_OPS_GPU_KERNEL(Attention, HopperScoredPrefillAttention, Level::kSm90,
                      Features(kHalfFloats, attention::kAddressing, attention::kScoring,
                               attention::kFinishing));

}  // namespace
}  // namespace infini::ops::gpu::prefill
