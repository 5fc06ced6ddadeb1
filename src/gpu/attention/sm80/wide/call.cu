#include "gpu/attention/sm80/wide/call.cuh"

#include <algorithm>
#include <cstdint>

#include "gpu/attention/sm80/layout.h"
#include "gpu/attention/sm80/tile/accepts.h"
#include "gpu/base/scratch.h"

namespace infini::ops::gpu::wide {
namespace {

// The tiles of a band read the same keys at the same time, so more of them take less from memory.
// But their rows should be full, the workers should fill the device, and pairs share their copies.
int ChooseBandTiles(const Attention::Args& args, int multiprocessors) {
  constexpr int kMostTiles = 8;
  // They settle near ties. On an H100 six tiles do a prompt 10% faster than two.
  constexpr double kGainPerTile = 0.007, kUnpaired = 0.8;
  const int group = args.group_size();
  if (int64_t{args.max_queries} * group <= kTileRows) return 1;
  // Unequal sequences may be a few prompts among many decodes.
  const bool is_uneven = args.query_offsets && args.query_tokens < args.batch * args.max_queries;
  const int64_t queries =
      is_uneven ? args.query_tokens / args.batch / kMostTiles + 1 : args.max_queries;
  const int least = std::max(CeilDiv(group, kTileRows), 2);
  int best = least;
  double best_speed = 0;
  for (int tiles = least; tiles <= kMostTiles; ++tiles) {
    const auto workers = multiprocessors / (int64_t{tiles} * args.num_kv_heads);
    const auto bands = CeilDiv<int64_t>(queries, tiles * kTileRows / group);
    const double speed =
        (tiles % 2 == 0 ? 1 : kUnpaired) * (1 + kGainPerTile * tiles) * workers / bands;
    if (speed <= best_speed) continue;
    best = tiles;
    best_speed = speed;
  }
  return best;
}

// If it costs few workers, their number is rounded so that equal sequences start where a worker
// does.
int CountWorkers(const Attention::Args& args, const Plan& plan, int room) {
  const int64_t bands = args.batch * CeilDiv(args.max_queries, plan.band_queries);
  const int keys = std::min(args.max_keys, args.window_left + plan.band_queries);
  const int64_t runs = std::max(CeilDiv(keys, kBlockKeys * plan.least_run), 1);
  const int64_t limit = std::clamp<int64_t>(room, 1, std::min<int64_t>(bands, INT32_MAX) * runs);
  const int64_t rounded =
      bands <= limit ? limit / bands * bands : CeilDiv(bands, CeilDiv(bands, limit));
  return static_cast<int>(16 * rounded >= 15 * limit ? rounded : limit);
}

}  // namespace

bool Accepts(const Attention::Args& args) {
  constexpr int kNarrowDims = 256;  // The other tensor-core kernels take these.
  const auto has_rows = [](std::size_t bytes, const attention::Operand& operand, DataType dtype,
                           int dims) {
    return HasRowsOf(bytes, operand, dtype, dims, kMaxKeyDims);
  };
  return std::max(args.head_dim, args.value_dim) > kNarrowDims && args.head_dim > 0 &&
         args.value_dim <= kMaxValueDims &&
         (args.mask.data == nullptr || args.mask.dim_stride == 1) &&
         std::max({args.batch, args.kv_entries, args.kv_tokens}) <= attention::kMaxLength &&
         has_rows(sizeof(uint4), args.q, args.dtype, args.head_dim) &&
         has_rows(sizeof(uint4), args.k, args.kv_dtype, args.head_dim) &&
         has_rows(sizeof(uint4), args.v, args.kv_dtype, args.value_dim) &&
         has_rows(sizeof(uint2), args.out, args.dtype, args.value_dim);
}

Call::Call(const Context& context, const Attention::Args& attention)
    : guard(context),
      args(attention),
      folds_scale(prefill::IsPlain(args)),
      shares_stages(args.ValuesArePrefixOfKeys()),
      temperature(prefill::Temperature::Of(folds_scale ? args.scale : 1)) {
  const int band_tiles = ChooseBandTiles(args, FactsOf(context).multiprocessors);
  plan.group_size = Divisor(args.group_size());
  plan.band_tiles = Divisor(band_tiles);
  plan.band_queries = std::min(band_tiles * kTileRows / args.group_size(), args.max_queries);
  // A full tile's part is nearly twice the size of a block of keys: 10% at 128 heads on an H100.
  plan.least_run = plan.band_queries * args.group_size() > kTileRows / 2 ? 2 : 1;
  plan.most_keys = std::min<int64_t>(args.capacity(), attention::kMaxLength);
  plan.is_simple = !args.query_offsets && !args.key_offsets && !args.kv_entry_ids &&
                   !args.left_pads && !args.top_left && args.window_left == attention::kUnbounded &&
                   args.max_queries == plan.band_queries;
}

void Run(const Context& context, Call& call, const std::function<void(dim3)>& launch) {
  const Attention::Args& args = call.args;
  Attention::Args bands = args;
  bands.max_queries = call.plan.band_queries;
  const auto lists_by_worker = [&](int workers) {
    return args.batch > workers || args.max_queries > bands.max_queries;
  };
  const auto splits_for = [&](int workers) {
    if (workers == 1) return SplitResults();
    const int listed = lists_by_worker(workers) ? workers : static_cast<int>(args.batch);
    return SplitResults(bands, kMaxValueDims, listed, workers + listed - 1);
  };
  const auto columns = static_cast<int>(call.plan.band_tiles.value() * args.num_kv_heads);
  const int wanted = CountWorkers(args, call.plan, FactsOf(context).multiprocessors / columns);
  const int workers = MostThatFitScratch(context, wanted,
                                         [&](int count) { return splits_for(count).size_bytes(); });
  call.plan.lists_by_worker = lists_by_worker(workers);
  call.splits = splits_for(workers);
  const Scratch scratch(context, call.splits.size_bytes());
  call.splits.PlaceAt(scratch.data());
  // Values are zeroed only outside the window, so those that a mask hides can always leak.
  const bool can_leak = CanLeakHiddenNans(args) || args.mask.data != nullptr;
  const ZeroedCounters alarm(context, can_leak ? sizeof(NanAlarm) : 0);
  call.alarm = alarm.data<NanAlarm>();

  launch(dim3(columns, workers));
  if (workers > 1) MergeBands(context, bands, call.splits);
  if (call.alarm != nullptr) RedoTilesWithNans(context, args, call.alarm);
}

}  // namespace infini::ops::gpu::wide
