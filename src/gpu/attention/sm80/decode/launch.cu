// Chooses the shape of the decode kernel and its workers, and launches it.

#include "gpu/attention/sm80/decode/accepts.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/strided.h"
#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/decode/kernel.cuh"
#include "gpu/attention/sm80/layout.h"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"

namespace infini::ops::gpu {
namespace decode {
namespace {

using attention::Max;
using attention::Min;

constexpr int kMaxQueries = 16;
constexpr int kMaxRows = 64;

int MostVisibleKeys(const Attention::Args& args) {
  const auto longest = static_cast<int>(Min<int64_t>(args.capacity(), attention::kMaxLength));
  return Min(longest, (args.top_left ? args.window_right : args.window_left) + args.max_queries);
}

int MostTiles(const Attention::Args& args) {
  return Max(CeilDiv(Min(args.max_keys, args.window_left + args.max_queries), kTileKeys), 1);
}

struct Warps {
  int per_multiprocessor;
  int per_block;  // A divisor of the KV heads, so that they all have the same queries and keys.
};

// Four warps keep 64 KB in flight, which saturates an H100's memory and leaves the fewest parts to
// merge. Eight hide the widening of fp8 (1.3x on an H200). They also fill a multiprocessor, so that
// a large merge before them cannot push them all onto half of the device (1.5x), and prefetch twice
// as much (3%). Warps that keep in step gain up to 4% on a long call, and lose 3% on a short one.
Warps ChooseWarps(const DeviceFacts& device, const Attention::Args& args, int num_columns,
                  size_t ring_bytes, size_t warp_bytes) {
  constexpr int kFewQueries = 16, kFewTiles = 64;  // The tiles of one multiprocessor.
  constexpr size_t kReservedBytes = 1024;          // By the system, for each block.
  const bool is_long =
      args.kv_dtype != args.dtype || args.batch * args.max_queries > kFewQueries ||
      args.batch * MostTiles(args) * num_columns > int64_t{kFewTiles} * device.multiprocessors;
  const auto fitting = device.shared_bytes_per_block / (warp_bytes + kReservedBytes);
  const int count =
      Min(is_long && ring_bytes <= kRingBytes ? kMaxBlockWarps : 4, static_cast<int>(fitting));
  // Above four, only a block that fills a multiprocessor shares the warps out evenly.
  int per_block = is_long ? count : 1;
  while (args.num_kv_heads % per_block != 0) per_block = Min(per_block - 1, 4);
  return {count, per_block};
}

// If it costs few workers, their number is rounded so that equal sequences start where a worker
// does, or so that the parts of a lone sequence are whole trips of the merge.
int CountWorkers(const Attention::Args& args, int room) {
  const int64_t limit = std::clamp<int64_t>(room, 1, args.batch * MostTiles(args));
  const int64_t unit = args.batch == 1 ? 64 : args.batch;
  const int64_t rounded =
      args.batch <= limit ? limit / unit * unit : CeilDiv(unit, CeilDiv(unit, limit));
  return static_cast<int>(8 * rounded >= 7 * limit ? rounded : limit);
}

// For each worker, or 0 to share out the tiles. Whole sequences save about 3 µs on an H100, where
// half of the workers keep the memory busy. But a warp alone takes 20 µs for 512 keys, so they must
// be short, and very short if fewer workers get one.
int CountWholeSequences(const Attention::Args& args, int room) {
  constexpr int kShortTiles = 40, kVeryShortTiles = 12;
  const int tiles = MostTiles(args);
  const int least_batch = room * (tiles <= kVeryShortTiles ? 3 : 7) / 16;
  if (tiles > kShortTiles || args.batch < Max(least_batch, 2)) return 0;
  return static_cast<int>(CeilDiv<int64_t>(args.batch, room));
}

Plan MakePlan(const DeviceFacts& device, const Attention::Args& args, int num_workers,
              int whole_sequences) {
  // On an H100 a longer search outlasts the kernel before, and costs more than its prefetch saves.
  constexpr int kMostSearched = 64;
  const bool has_plain_keys = !args.key_offsets && !args.kv_entry_ids && !args.left_pads;
  Plan plan{Divisor(num_workers), Divisor(args.kv_tokens)};
  plan.most_visible_keys = MostVisibleKeys(args);
  plan.whole_sequences = whole_sequences;
  plan.has_only_lengths = has_plain_keys && !args.query_offsets;
  plan.has_extras = !attention::OnlyScales(args);
  plan.guesses_keys = has_plain_keys && device.overlaps_launches &&
                      (whole_sequences > 0 || args.batch <= kMostSearched);
  return plan;
}

template <typename S>
bool Decode(const Context& context, const Attention::Args& args) {
  const DeviceFacts& device = FactsOf(context);
  const int num_columns =
      args.num_kv_heads * CeilDiv(args.max_queries * args.group_size(), kTileRows);
  Warps warps = ChooseWarps(device, args, num_columns, S::kStages * S::kStageBytes,
                            sizeof(typename S::Shared));
  const int room = Max(warps.per_multiprocessor * device.multiprocessors / num_columns, 1);
  const int whole_sequences = CountWholeSequences(args, room);
  // Then some multiprocessors may stay short of warps, and small blocks spread them evenly.
  if (whole_sequences > 0) warps.per_block = 1;
  const auto splits_for = [&](int num_workers) {
    if (num_workers == 1 || whole_sequences > 0) return SplitResults();
    const auto num_sequences = static_cast<int>(Min<int64_t>(args.batch, num_workers));
    return SplitResults(args, S::kDim, num_sequences, num_workers + num_sequences - 1);
  };
  const int num_workers =
      whole_sequences > 0 ? static_cast<int>(CeilDiv<int64_t>(args.batch, whole_sequences))
                          : MostThatFitScratch(context, CountWorkers(args, room), [&](int count) {
                              return splits_for(count).size_bytes();
                            });
  const Plan plan = MakePlan(device, args, num_workers, whole_sequences);

  SplitResults splits = splits_for(num_workers);
  const Scratch scratch(context, splits.size_bytes());
  splits.PlaceAt(scratch.data());
  Launch(context, DecodeKernel<S>,
         {dim3(num_columns / warps.per_block, num_workers), dim3(kWarpSize, warps.per_block),
          warps.per_block * sizeof(typename S::Shared)},
         args, plan, splits, IndexGuard(context));
  if (splits.max_parts() > 0) MergeSplits(context, args, splits);
  if (CanLeakHiddenNans(args)) RedoTilesWithNans(context, args, nullptr);
  return true;
}

template <typename T>
bool DecodeWithQuery(const Context& context, const Attention::Args& args) {
  const int dim = Max(args.head_dim, args.value_dim);
  if (args.kv_dtype != args.dtype) {
    return (dim <= 128 ? Decode<Shape<T, 1, 128>> : Decode<Shape<T, 1, 256>>)(context, args);
  }
  if (dim <= 64) return Decode<Shape<T, 2, 64>>(context, args);
  return (dim <= 128 ? Decode<Shape<T, 2, 128>> : Decode<Shape<T, 2, 256>>)(context, args);
}

bool DecodeAttention(const Context& context, const Attention::Args& args) {
  if (!DecodeAccepts(args)) return false;
  return DispatchHalfFloat(
      args.dtype, [&](auto zero) { return DecodeWithQuery<decltype(zero)>(context, args); });
}

INFINI_OPS_GPU_KERNEL(Attention, DecodeAttention, Level::kSm80,
                      Features(kHalfFloats, kFloat8s, attention::kAddressing, attention::kScoring,
                               Attention::Feature::kMask, Attention::Feature::kFloat8Queries,
                               attention::kFinishing),
                      /*priority=*/1);

// Whether `TileLoader` can count the chunks of a cache in 32 bits, which is up to 32 GiB.
bool IsLoadable(const Attention::Args& args, const attention::Operand& cache, int num_dims) {
  const int64_t span = std::abs(cache.entry_stride) * (args.kv_entries - 1) +
                       std::abs(cache.token_stride) * (args.kv_tokens - 1) +
                       std::abs(cache.head_stride) * (args.num_kv_heads - 1);
  const auto chunk_dims = static_cast<int64_t>(kChunkBytes / kDataTypeToSize.at(args.kv_dtype));
  return span / chunk_dims <= INT32_MAX && HasRowsOf(kChunkBytes, cache, args.kv_dtype, num_dims);
}

}  // namespace
}  // namespace decode

bool DecodeAccepts(const Attention::Args& args) {
  using namespace decode;  // NOLINT(google-build-using-namespace)
  const bool has_few_rows =
      args.max_queries == 1 || (args.max_queries <= kMaxQueries &&
                                int64_t{args.max_queries} * args.group_size() <= kMaxRows);
  // Tiles are numbered in an `int`, whatever the lengths turn out to be.
  const bool has_few_tiles = args.batch <= (1 << 30) / TilesFor(static_cast<int>(args.capacity()));
  return has_few_rows && has_few_tiles &&
         HasRowsOf(kChunkBytes, args.q, args.q_dtype, args.head_dim) &&
         HasRowsOf(sizeof(uint32_t), args.out, args.dtype, args.value_dim) &&
         IsLoadable(args, args.k, args.head_dim) && IsLoadable(args, args.v, args.value_dim);
}

}  // namespace infini::ops::gpu
