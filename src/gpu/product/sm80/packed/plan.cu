#include "gpu/product/sm80/packed/plan.h"

#include <algorithm>
#include <cmath>

#include "gpu/base/device.h"
#include "gpu/product/layout.h"
#include "gpu/product/sm80/group_walk.cuh"

namespace infini::ops::gpu::packed {
namespace {

// What a plan is chosen by. The rest follows from it.
struct Tiling {
  int tokens = 0;
  int strips = 0;
  int parts = 0;
  int depth_warps = 0;
};

// A block's time in microseconds, fitted to a sweep of int4 over 13 shapes on an H100. There, the
// tiling that it favours is 2% slower than the best one on average.
struct Costs {
  float tile;        // For a warp to multiply one tile, and further
  float tile_token;  // for each token.
  float idle_warps;  // A scheduler's stalls, as so many warps more.
  float bytes;       // Those that reach shared memory in a microsecond.
  float panel;       // To begin and end a panel, and further
  float sum;         // for each token of each strip of each column of warps.
  float split;       // To share a sum, and further
  float split_sum;   // for each token of each strip of each part.
};

constexpr Costs kAmpere{0.137F, 0.0034F, 0.6F, 45e3F, 1.95F, 2.6e-3F, 1.04F, 1e-3F};
constexpr Costs kHopperMma{0.108F, 0.0029F, 0.33F, 90e3F, 1.5F, 1.5e-3F, 0.9F, 1e-3F};
constexpr Costs kHopperWgmma{0.145F, 0.0013F, 0.7F, 90e3F, 2, 0.9e-3F, 1.4F, 0.3e-3F};

// What the host can tell of the groups' sizes. Ragged ones are taken to be drawn at random.
class GroupSizes {
 public:
  explicit GroupSizes(const Product::Args& args) {
    const auto m = static_cast<float>(args.m);
    mean_ = large_ = m;
    if (!args.groups.is_ragged || args.groups.count <= 1) return;
    const auto count = static_cast<float>(args.groups.count);
    most_used_ = std::min(m, count);
    used_ = count * (1 - std::exp(-m / count));
    mean_ = m / used_;
    large_ = m / count + 2 * std::sqrt(m / count);
    is_known_ = false;
  }

  float mean() const { return mean_; }

  // A size that few groups exceed.
  float large() const { return large_; }

  // How often the busiest multiprocessor takes a block, if each tile of tokens needs `blocks`.
  float Waves(int tokens, int blocks, int multiprocessors) const {
    const auto waves = [&](float tiles) { return tiles * blocks / multiprocessors; };
    if (is_known_) return std::ceil(waves(std::ceil(mean_ / tokens)));
    // What is uncertain is rounded up by half, on average.
    if (tokens < large_) return std::max(1.0F, waves(used_ * (mean_ / tokens + 0.5F)) + 0.5F);
    return std::clamp(waves(used_) + 0.5F, 1.0F, std::ceil(waves(most_used_)));
  }

 private:
  bool is_known_ = true;
  float used_ = 1;  // The groups that have rows.
  float most_used_ = 1;
  float mean_;  // Of those.
  float large_;
};

class Planner {
 public:
  Planner(const Context& context, const Product::Args& args, Level level)
      : args_(args),
        sizes_(args),
        is_hopper_(level == Level::kSm90),
        multiprocessors_(FactsOf(context).multiprocessors),
        room_bytes_(static_cast<int>(FactsOf(context).shared_bytes_per_block) - kOtherBytes),
        all_strips_(CeilDiv(args.b.format.n, kTileRows)),
        strip_tiles_(CeilDiv(args.b.format.k, kTileColumns)) {}

  // The tiling with the least estimated time.
  Tiling Choose() const {
    const int limit = is_hopper_ ? kMostWgmmaTokens : kMostAmpereTokens;
    int most_tokens = 8;
    while (most_tokens < limit && most_tokens < sizes_.large()) most_tokens *= 2;
    const int least_tokens = std::min(most_tokens, std::max(most_tokens / 4, 32));

    Tiling best;
    float least = 0;
    for (int tokens = most_tokens; tokens >= least_tokens; tokens /= 2) {
      const int token_tiles = TokenTiles(tokens);
      const int step = UsesWgmma(tokens) ? 4 : kMmaStrips;
      for (int strips = step; strips <= kMaxStrips; strips += step) {
        const int works = CeilDiv(all_strips_, strips) * token_tiles;
        for (int parts = 1; parts == 1 || CanSplit(works, parts); parts *= 2) {
          Tiling tiling{tokens, strips, parts};
          tiling.depth_warps = DepthWarps(tiling);
          if (tiling.depth_warps == 0) continue;
          const float time = Microseconds(tiling);
          if (best.parts == 0 || time < least) best = tiling, least = time;
        }
      }
    }
    return best;
  }

  Plan Complete(const Tiling& tiling) const {
    Plan plan{};
    plan.uses_wgmma = UsesWgmma(tiling.tokens);
    plan.tokens = tiling.tokens;
    plan.input_tokens = InputTokens(tiling);
    plan.strips = tiling.strips;
    plan.row_warps = {RowWarps(tiling)};
    plan.depth_warps = tiling.depth_warps;
    plan.token_threads = {tiling.strips * kTileRows / 8};

    plan.token_tiles = TokenTiles(tiling.tokens);
    plan.panels = CeilDiv(all_strips_, tiling.strips);
    const int out_strips = CeilDiv(DividedRows(args_), kTileRows);
    plan.panel_strips = out_strips / plan.panels;
    plan.larger_panels = out_strips % plan.panels;
    plan.parts = tiling.parts;
    plan.strip_tiles = strip_tiles_;
    plan.part_tiles = CeilDiv(strip_tiles_, tiling.parts);
    const int works = plan.panels * plan.token_tiles;
    plan.clusters = works;
    if (is_hopper_ && tiling.parts == 1) {
      plan.clusters = args_.groups.is_ragged ? std::min(works, multiprocessors_)
                                             : CeilDiv(works, CeilDiv(works, multiprocessors_));
    }
    plan.reads_weights_once = sizes_.large() <= tiling.tokens;

    plan.stage_bytes = RoundUp(tiling.depth_warps * ColumnBytes(tiling), kStageAlignment);
    SizeRing(plan);
    return plan;
  }

 private:
  // Of shared memory: what the kernels declare, the ring's alignment, and that of its stages.
  static constexpr int kOtherBytes = 7 << 10;

  bool UsesWgmma(int tokens) const { return is_hopper_ && tokens > kMostMmaTokens; }

  int TokenTiles(int tokens) const {
    return static_cast<int>(std::min(args_.m, args_.groups.CountTiles(args_.m, tokens)));
  }

  int WarpStrips(const Tiling& tiling) const { return UsesWgmma(tiling.tokens) ? 1 : kMmaStrips; }
  int RowWarps(const Tiling& tiling) const { return tiling.strips / WarpStrips(tiling); }

  int InputTokens(const Tiling& tiling) const {
    return args_.m < 8 ? static_cast<int>(args_.m) : tiling.tokens;
  }

  // The bytes of a stage for each column of warps.
  int ColumnBytes(const Tiling& tiling) const {
    return tiling.strips * args_.b.format.tile_bytes +
           InputTokens(tiling) * kInputRowsPerTile * kInputRowBytes;
  }

  // All blocks must then run at once, and each have a tile.
  bool CanSplit(int works, int parts) const {
    // Hopper's multiprocessors come in groups that clusters of 4 do not fill.
    const int blocks = is_hopper_ && parts == 4 ? multiprocessors_ * 7 / 8 : multiprocessors_;
    return !args_.groups.is_ragged && parts <= (is_hopper_ ? 4 : 8) && works <= blocks / parts &&
           (parts - 1) * CeilDiv(strip_tiles_, parts) < strip_tiles_;
  }

  // As many as there is room for, or 0 if there is none. Deeper steps than these are slower.
  int DepthWarps(const Tiling& tiling) const {
    const int rows = RowWarps(tiling);
    const int sum_bytes = is_hopper_ ? 0 : tiling.tokens * (tiling.strips * kTileRows + 4) * 4;
    return std::min({is_hopper_ && rows > 1 ? 4 : 8,
                     MostWarps(UsesWgmma(tiling.tokens), tiling.tokens) / rows,
                     room_bytes_ / std::max(kLeastStages * ColumnBytes(tiling), sum_bytes),
                     CeilDiv(strip_tiles_, tiling.parts)});
  }

  float Microseconds(const Tiling& tiling) const {
    const int blocks = CeilDiv(all_strips_, tiling.strips) * tiling.parts;
    const float waves = sizes_.Waves(tiling.tokens, blocks, multiprocessors_);
    const int steps = CeilDiv(CeilDiv(strip_tiles_, tiling.parts), tiling.depth_warps);
    const int warps = RowWarps(tiling) * tiling.depth_warps;
    const Costs& costs = !is_hopper_                ? kAmpere
                         : UsesWgmma(tiling.tokens) ? kHopperWgmma
                                                    : kHopperMma;
    // Those of the busiest scheduler. With ragged groups, the mean fits a sweep 3% better.
    const float turns = args_.groups.is_ragged ? warps / 4.0F : CeilDiv(warps, 4);
    const float tiles = WarpStrips(tiling) * (turns + costs.idle_warps);
    const float step = std::max(tiles * (costs.tile + costs.tile_token * tiling.tokens),
                                tiling.depth_warps * ColumnBytes(tiling) / costs.bytes);
    const float sums = std::min<float>(sizes_.mean(), tiling.tokens) * tiling.strips;
    const float split = tiling.parts > 1 ? costs.split + costs.split_sum * sums * tiling.parts : 0;
    return waves * (steps * step + costs.panel + costs.sum * sums * tiling.depth_warps + split);
  }

  // The constants come from sweeps on an H100, of single products and of a model's step.
  int Stages(const Plan& plan, int step_bytes, bool has_more_panels) const {
    if (!is_hopper_) return kLeastStages;
    const int most = std::min(room_bytes_ / plan.stage_bytes, kMaxStages);
    const bool has_bytes = args_.b.format.tile_bytes >= kTileRows * kTileColumns;
    // With few tokens, asking for more weights at once delays the first ones, and costs up to 10%.
    const int wanted = plan.uses_wgmma || (args_.groups.is_ragged && has_more_panels) ? most
                       : plan.tokens == 8 && !has_more_panels
                           ? std::max(CeilDiv(64 << 10, step_bytes), has_bytes ? 2 : 3)
                           : std::max((120 << 10) / step_bytes, kLeastStages);
    return std::min(wanted, std::max(most, kLeastStages));
  }

  void SizeRing(Plan& plan) const {
    const int tile_bytes = plan.strips * args_.b.format.tile_bytes;
    const int step_bytes = plan.depth_warps * tile_bytes;
    const bool has_more_panels = plan.clusters < plan.panels * plan.token_tiles;
    plan.stages = Stages(plan, step_bytes, has_more_panels);

    // More would only delay the first stage.
    const bool is_long = plan.part_tiles > (192 << 10) / tile_bytes;
    const int prefetched_kib = plan.tokens > 16 ? 16 : plan.tokens == 8 && is_long ? 64 : 32;
    plan.prefetched_steps = CeilDiv(prefetched_kib << 10, step_bytes);
    plan.closing_steps = (32 << 10) / step_bytes;

    // If two blocks fit a multiprocessor, the next product's blocks crowd onto the multiprocessors
    // that come free first. That costs a model's step 15%.
    const int ring_bytes =
        std::max(plan.stages * plan.stage_bytes, std::min(116 << 10, room_bytes_));
    // While a block has more panels to come, its sums have only one stage to pass through.
    const int buffer_bytes = has_more_panels ? plan.stage_bytes : ring_bytes;
    const int token_bytes = plan.depth_warps * plan.sum_stride() * static_cast<int>(sizeof(float));
    plan.pass_tokens =
        plan.uses_wgmma ? std::min(plan.tokens, buffer_bytes / token_bytes / 8 * 8) : plan.tokens;
    plan.shared_bytes = std::max(ring_bytes, plan.pass_tokens * token_bytes) + kStageAlignment;
  }

  const Product::Args& args_;
  GroupSizes sizes_;
  bool is_hopper_;
  int multiprocessors_;
  int room_bytes_;
  int all_strips_;
  int strip_tiles_;
};

}  // namespace

bool SuitsPackedProduct(const Product::Args& args) {
  const PackedFormat& format = args.b.format;
  const Epilogue& epilogue = args.epilogue;
  if (!format || !IsLinear(args)) return false;
  // Only groups of 64 fill two slots evenly.
  const bool has_even_groups = format.scale_slots != 2 || format.group_size == 64;
  const auto input = reinterpret_cast<std::uintptr_t>(args.a.data) / 2;
  const bool is_aligned = (input | args.k | args.a.row_stride) % 8 == 0 &&
                          (!HasHalves(args) || args.OutColumns() % kTileRows == 0);
  // Tokens and works are counted in 32 bits.
  const std::int64_t works = INT32_MAX / 8 / CeilDiv(format.n, kTileRows);
  return has_even_groups && is_aligned && HasAtMostBias(epilogue) &&
         args.groups.CountTiles(args.m, 8) <= works &&
         (!args.groups.is_ragged || FitsGroupWalk(args, 8, CeilDiv(format.n, kTileRows)));
}

Plan PlanFor(const Context& context, const Product::Args& args, Level level) {
  const Planner planner(context, args, level);
  return planner.Complete(planner.Choose());
}

}  // namespace infini::ops::gpu::packed
