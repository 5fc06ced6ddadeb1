// What the host decides for the Hopper prefill kernel, knowing only the shapes and the longest
// lengths.

#include "gpu/attention/sm90/prefill/launch.cuh"

#include <algorithm>
#include <numeric>

#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/decode/accepts.h"
#include "gpu/attention/sm80/tile/accepts.h"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/base/sm90/ring.cuh"
#include "gpu/base/sm90/tensor_map.cuh"

namespace infini::ops::gpu::prefill {
namespace {

// The decode kernel starts sooner, and wins with one query, except on many wide heads (121 against
// 132 µs on an H100). With more queries it needs a second pass, for NaNs or for rows past 16.
bool PrefersDecode(const Attention::Args& args) {
  constexpr int kDecodeRows = 16, kWideDim = 256, kManyStreams = 64;
  if (!DecodeAccepts(args)) return false;
  if (args.max_queries > 1) {
    return !CanLeakHiddenNans(args) && args.max_queries * args.group_size() <= kDecodeRows;
  }
  return args.head_dim < kWideDim || args.kv_dtype != args.dtype || !args.block_table ||
         args.batch * args.num_kv_heads < kManyStreams;
}

// Two blocks halve each other's copies, which pages need. Without grouped heads they also double
// the positions in a tile, and with them the masked part of a causal one. With an odd number of KV
// heads they cannot part, so one would idle in a sequence of few queries.
int ChooseClusterSize(const Attention::Args& args, const HopperVariant& variant) {
  const bool may_be_few =
      (args.query_offsets && args.batch > 1) ||
      Tiling(args, variant.consumers, /*cluster_size=*/1).CutOf(args.max_queries).tiles == 1;
  if (args.num_kv_heads % 2 != 0 && may_be_few) return 1;
  return args.group_size() > 1 || args.block_table ? 2 : 1;
}

// Whether a split could repay the plan and the merge, which cost about 4 µs on an H100.
bool MaySplit(const Attention::Args& args, int tiles, int clusters) {
  constexpr int kFewestKeys = 1024, kEnoughRounds = 4;
  const int64_t window = int64_t{args.window_left} + args.window_right + 1;
  if (std::min<int64_t>(args.max_keys, window) < kFewestKeys) return false;
  const bool has_equal_lengths =
      args.batch == 1 || !(args.query_offsets || args.key_offsets || args.key_lengths);
  const bool is_fresh_prompt = args.window_right == 0 && args.max_keys < 2 * args.max_queries;
  return !has_equal_lengths || !(is_fresh_prompt || tiles >= kEnoughRounds * clusters);
}

template <int kOuter>
bool Encode(CUtensorMap& map, const attention::Operand& operand, DataType dtype, int dim,
            const TensorMapAxis (&outer)[kOuter]) {
  return kDataTypeToSize.at(dtype) == 1 ? EncodeTensorMap<uint8_t>(map, operand.data, dim, outer)
                                        : EncodeTensorMap<uint16_t>(map, operand.data, dim, outer);
}

bool EncodeTensorMaps(HopperParams& params) {
  const Attention::Args& args = params.args;
  const auto encode_cache = [&](CUtensorMap& map, const attention::Operand& cache, int dim) {
    return Encode(map, cache, args.kv_dtype, dim,
                  {{args.kv_tokens, cache.token_stride, static_cast<int>(params.box_keys.value())},
                   {args.num_kv_heads, cache.head_stride, 1},
                   {args.kv_entries, cache.entry_stride, 1}});
  };
  const auto encode_queries = [&](bool is_packed) {
    const Packing& packing = params.tiling.packing(is_packed);
    return Encode(params.q_maps[is_packed ? 1 : 0], args.q, args.q_dtype, args.head_dim,
                  {{args.num_heads, args.q.head_stride, packing.num_heads()},
                   {args.query_tokens, args.q.token_stride, packing.num_queries()},
                   {args.query_offsets ? 1 : args.batch, args.q.entry_stride, 1}});
  };
  return encode_cache(params.k_map, args.k, args.head_dim) &&
         encode_cache(params.v_map, args.v, args.value_dim) && encode_queries(false) &&
         encode_queries(true);
}

// Nothing unless the heads share the mask, and there is room.
MaskSpans ChooseMaskSpans(const Context& context, const Attention::Args& args) {
  if (args.mask.data == nullptr || args.mask.head_stride != 0) return {};
  const MaskSpans spans(args);
  return spans.size_bytes() <= AvailableScratch(context) ? spans : MaskSpans();
}

}  // namespace

bool LaunchHopper(const Context& context, const Attention::Args& args,
                  const HopperVariant& variant) {
  if (!Accepts(args) || PrefersDecode(args)) return false;
  const int cluster_size = ChooseClusterSize(args, variant);
  int box_keys = variant.block_keys;
  if (args.block_table) box_keys = static_cast<int>(std::gcd<int64_t>(box_keys, args.kv_tokens));
  if (box_keys == variant.block_keys) box_keys /= cluster_size;
  constexpr int kSwizzleRows = 8;
  if (box_keys % kSwizzleRows != 0 || (args.block_table && args.left_pads)) return false;
  const auto unpacked_tiles = MostTiles(args, kStripRows, variant.consumers * cluster_size);
  if (!unpacked_tiles) return false;

  const Tiling tiling(args, variant.consumers, cluster_size);
  const auto parts_for = [&](int shares) { return TileParts(tiling, variant.value_dim, shares); };
  HopperParams params{args,
                      IndexGuard(context),
                      tiling,
                      TileOrder(args),
                      parts_for(1),
                      Divisor(box_keys),
                      Divisor(args.kv_tokens),
                      Scoring::Of(args, args.scale)};
  if (!EncodeTensorMaps(params)) return false;
  const Cut longest = tiling.CutOf(args.max_queries);
  params.max_tiles = static_cast<int>(
      std::min<int64_t>(*unpacked_tiles, args.batch * longest.streams * longest.tiles));
  const bool narrows_queries = args.q_dtype == DataType::kBFloat16 && args.kv_dtype != args.dtype;
  params.redoes_nans = CanLeakHiddenNans(args) || args.mask.data != nullptr || narrows_queries;

  params.mask_spans = ChooseMaskSpans(context, args);
  const Scratch spans_scratch(context, params.mask_spans.size_bytes());
  params.mask_spans.PlaceAt(spans_scratch.data());

  int clusters = FactsOf(context).multiprocessors / cluster_size;
  if (MaySplit(args, params.max_tiles, clusters)) {
    params.max_shares = MostThatFitScratch(
        context, clusters, [&](int shares) { return parts_for(shares).size_bytes(); });
  }
  if (params.max_shares == 1) clusters = std::min(clusters, params.max_tiles);
  params.parts = parts_for(params.max_shares);
  const Scratch parts_scratch(context, params.parts.size_bytes());
  params.parts.PlaceAt(parts_scratch.data());

  const bool has_indices = args.query_offsets || args.key_offsets || args.key_lengths ||
                           args.kv_entry_ids || args.left_pads;
  params.has_fixed_tiles = !has_indices && params.max_shares == 1 &&
                           params.mask_spans.size() == 0 && args.kv_dtype == args.dtype;

  const bool draws_tickets = clusters < params.max_tiles + params.max_shares - 1;
  const ZeroedCounters counters(context, draws_tickets ? sizeof(TicketCounters) : 0);
  params.tickets = counters.data<TicketCounters>();

  SummarizeMask(context, args, params.mask_spans);
  Launch(context, variant.kernel,
         {static_cast<unsigned>(clusters * cluster_size),
          static_cast<unsigned>((1 + variant.consumers) * kWarpgroupThreads), variant.shared_bytes,
          static_cast<unsigned>(cluster_size)},
         params);
  MergeTileParts(context, args, tiling, params.parts);
  return true;
}

}  // namespace infini::ops::gpu::prefill
