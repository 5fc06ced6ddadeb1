// The streaming product for ragged groups of few rows each, in fp16, bf16 or fp8. As there, weights
// take the 64-row side of `wgmma`, and one block on each multiprocessor streams them through a
// ring. But only the device knows the groups, so the blocks divide the work there, and each tile
// gets the narrowest `wgmma` that holds its tokens. Two producer warps fill the ring, and two
// consumer warpgroups multiply half of a tile's weights each.

#include <algorithm>
#include <cstdint>

#include "gpu/product/layout.h"
#include "gpu/product/sm90/streaming/ragged/consumer.cuh"
#include "gpu/product/sm90/streaming/ragged/producers.cuh"

namespace infini::ops::gpu::streaming::ragged {
namespace {

template <typename Input>
__device__ __forceinline__ void Initialize(const Problem& problem, Barriers& barriers) {
  if (threadIdx.x == 0) {
    // Every thread that writes or reads scales arrives itself, which is the only order that
    // racecheck sees.
    constexpr bool kHasScales = KTileLayout<Input>::kHasScales;
    for (int stage = 0; stage < kMaxStages; ++stage) {
      barriers.full[stage].Init(kHasScales ? 2 + 32 : 2);
      barriers.empty[stage].Init(kHasScales ? kConsumerThreads : kTileStrips);
    }
    FenceMbarrierInit();
  } else if (threadIdx.x == 32) {
    for (const CUtensorMap& map : problem.weights) PrefetchTensorMap(map);
  } else if (threadIdx.x == 64) {
    for (int width = 0; width <= problem.widest; ++width) PrefetchTensorMap(problem.input[width]);
  }
}

template <typename Input>
__global__ void __launch_bounds__(kThreads, 1)
    RaggedStreamingKernel(const __grid_constant__ Problem problem) {
  __shared__ Barriers barriers;
  __shared__ Schedule schedule;
  const int warp = UniformWarpIndex();
  Initialize<Input>(problem, barriers);
  if (!problem.is_settled) WaitThenAllow();
  schedule.Make(problem);

  if (warp == kTileStrips) {
    ProduceWeights<Input>(problem, schedule, barriers);
  } else if (warp > kTileStrips) {
    ProduceInput<Input>(problem, schedule, barriers);
  } else {
    if (!problem.has_slots && blockIdx.x == gridDim.x - 1) {
      problem.guard.CheckEnds(problem.args, kConsumerThreads);
    }
    Consumer<Input>(problem, barriers, warp).Run(schedule);
  }
}

// A group with more rows than the widest tile has its weights read again. So the tile is several
// times as wide as the mean group, which leaves an uneven routing few such readings.
int MostTokensFor(const Product::Args& args) {
  const std::int64_t wanted = 8 * args.m / std::min(args.m, args.groups.count);
  return TokensOfWidth(
      WidthFor(static_cast<int>(std::min({wanted, args.m, std::int64_t{kMaxTokens}}))));
}

void FindStrips(Problem& problem) {
  const Product::Args& args = problem.args;
  const bool is_gated = args.epilogue.is_gated;
  problem.row_step = is_gated ? static_cast<int>(args.GateStep()) : 1;
  problem.half_step = is_gated ? static_cast<int>(args.UpOffset()) : kStripRows / 2;
  problem.strip_step = is_gated ? kStripRows / 2 * problem.row_step : kStripRows;
}

template <typename Input>
bool Encode(Problem& problem) {
  const Product::Args& args = problem.args;
  const std::int64_t stride = args.b.column_stride;
  bool is_encoded = true;
  for (int strips = 1; strips <= kTileStrips; ++strips) {
    is_encoded &=
        EncodeTensorMap<Input>(problem.weights[strips - 1], args.b.data, args.k,
                               {{kStripRows / 2, problem.row_step * stride, kStripRows / 2},
                                {2, problem.half_step * stride, 2},
                                {problem.strips.value(), problem.strip_step * stride, strips},
                                {args.groups.count, args.b.group_stride, 1}});
  }
  const std::int64_t rows = args.m / problem.rows_per_input.value();
  for (int width = 0; width <= problem.widest; ++width) {
    is_encoded &=
        EncodeTensorMap<Input>(problem.input[width], args.a.data, args.k,
                               {{rows, args.a.row_stride, TokensOfWidth(width)}, {1, 0, 1}});
  }
  return is_encoded;
}

// Over half of a multiprocessor's shared memory. If two blocks fit, some multiprocessors get two
// and others none, which costs 10 to 20% on an H100.
template <typename Input>
void PlanRing(Problem& problem) {
  constexpr int kRingBytes = 150 << 10, kMostRingBytes = 200 << 10, kLeastStages = 3;
  // Stages of one k-tile cost up to a tenth. On an H200, three read 2% faster than two, except in
  // the short products of unsorted slots.
  const int k_tile_bytes = KTileLayout<Input>(kTileStrips, problem.widest).bytes;
  const bool takes_three = !problem.has_slots && kLeastStages * 3 * k_tile_bytes <= kMostRingBytes;
  problem.stage_bytes = (takes_three ? 3 : 2) * k_tile_bytes;
  problem.stages = std::clamp(kRingBytes / problem.stage_bytes, kLeastStages, kMaxStages);
  for (int width = 0; width <= problem.widest; ++width) {
    for (int strips = 1; strips <= kTileStrips; ++strips) {
      problem.stage_k_tiles[width][strips - 1] =
          KTileLayout<Input>(strips, width).CountIn(problem.stage_bytes);
    }
  }
}

template <typename Input>
bool LaunchFor(const Context& context, Problem& problem) {
  if (!Encode<Input>(problem)) return false;
  PlanRing<Input>(problem);
  problem.k_tiles = CeilDiv(static_cast<int>(problem.args.k), kSwizzleColumns<Input>);
  const std::size_t ring_bytes = kSwizzleAlignment + problem.stages * problem.stage_bytes;
  Launch(context, RaggedStreamingKernel<Input>,
         {static_cast<unsigned>(problem.blocks.value()), kThreads, ring_bytes}, problem);
  return true;
}

// `slots` is null for groups that have ends.
bool LaunchRagged(const Context& context, const Product::Args& args, const Slots* slots) {
  if (args.a.column_stride != 1 || args.out.column_stride != 1) return false;
  const bool has_slots = slots != nullptr;
  Problem problem{{},
                  {},
                  args,
                  GroupGuard(context),
                  has_slots ? *slots : Slots{ExpertOfSlot(context, {})},
                  Divisor(args.n / kStripRows),
                  Divisor(GridFor(FactsOf(context).multiprocessors)),
                  Divisor(has_slots && slots->is_first ? slots->expert_of.choices.top_k : 1),
                  Divisor(has_slots ? TokensOfWidth(0) : MostTokensFor(args))};
  problem.has_slots = has_slots;
  problem.is_settled = has_slots && !slots->is_first;
  const std::int64_t groups = args.groups.count + (args.groups.may_skip_padding ? 0 : 1);
  problem.runs = static_cast<int>(has_slots ? args.m : groups);
  problem.widest = WidthFor(static_cast<int>(problem.most_tokens.value()));
  if (problem.runs + args.m / problem.most_tokens.value() > Schedule::kCapacity) return false;
  FindStrips(problem);
  if (args.a.dtype == DataType::kFloat8E4M3) return LaunchFor<Float8E4M3>(context, problem);
  return DispatchHalfFloat(args.dtype,
                           [&](auto zero) { return LaunchFor<decltype(zero)>(context, problem); });
}

bool RaggedStreamingProduct(const Context& context, const Product::Args& args) {
  // On an H100, the tall product is the faster beyond these.
  const int most_mean_rows = args.a.dtype == DataType::kFloat8E4M3 ? 16 : 32;
  return args.groups.is_ragged && args.m <= most_mean_rows * args.groups.count &&
         TakesWeights(args) && LaunchRagged(context, args, nullptr);
}

INFINI_OPS_GPU_KERNEL(Product, RaggedStreamingProduct, Level::kSm90, kFeatures, /*priority=*/12);

}  // namespace

bool TakesWeights(const Product::Args& args) {
  constexpr std::int64_t kMostStrips = INT32_MAX / 2 / Schedule::kCapacity;
  const auto bytes = static_cast<std::int64_t>(kDataTypeToSize.at(args.b.dtype));
  const MatrixView rows{args.b.data, 0, args.b.column_stride | args.b.group_stride,
                        args.b.row_stride};
  return args.n % kStripRows == 0 && args.n / kStripRows <= kMostStrips && args.k > 0 &&
         args.k <= INT32_MAX / 2 && HasWholeVectors(rows, args.k, bytes) &&
         HasAtMostBias(args.epilogue);
}

bool LaunchOnSlots(const Context& context, const Product::Args& args, const Slots& slots) {
  return LaunchRagged(context, args, &slots);
}

}  // namespace infini::ops::gpu::streaming::ragged
