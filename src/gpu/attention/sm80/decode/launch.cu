// Attention for a few queries per sequence, which is bound by reading K and V.
//
// A warp is one worker (see schedule.cuh) for one column: 16 rows of one KV head. The warps
// of a block have neighbouring heads and keep in step, so that they read adjacent memory. Each has
// a `cp.async` ring and a softmax of its own. It writes the output of a sequence that it has to
// itself, and otherwise leaves its part for `MergeSplits`.

#include "gpu/attention/sm80/decode/accepts.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/strided.h"
#include "gpu/attention/hidden_nans.h"
#include "gpu/attention/sm80/decode/loader.cuh"
#include "gpu/attention/sm80/decode/prefetch.cuh"
#include "gpu/attention/sm80/decode/rows.cuh"
#include "gpu/attention/sm80/decode/schedule.cuh"
#include "gpu/attention/sm80/layout.h"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/base/sm80/ptx.cuh"

namespace infini::ops::gpu {
namespace decode {
namespace {

using attention::KeyRange;
using attention::Max;
using attention::Min;
using attention::Sequence;

constexpr int kMaxQueries = 16;
constexpr int kMaxRows = 64;
constexpr int kRingBytes = 16 * 1024;
constexpr int kMaxBlockWarps = 8;

template <typename T, int kElementBytes, int kPaddedDim>
struct Shape {
  using Loader = TileLoader<kElementBytes, kPaddedDim>;
  using Rows = QueryRows<T, kElementBytes, kPaddedDim>;
  static constexpr int kDim = kPaddedDim;
  static constexpr int kBytes = kElementBytes;
  static constexpr int kStageBytes = Loader::Layout::kStageBytes;
  static constexpr int kStages = Max(kRingBytes / kStageBytes, 2);
  using Ring = char[kStages][kStageBytes];
};

template <typename S>
__device__ void Walk(const Plan& plan, KeyRange keys, typename S::Loader& loader,
                     typename S::Rows& rows, typename S::Ring& ring, const IndexGuard& guard) {
  constexpr int kLead = (S::kStages - 1) * kTileKeys;
  int stage = 0;
#pragma unroll 1
  for (int key = keys.begin - kLead; key < keys.end; key += kTileKeys) {
    __syncthreads();  // Only for speed.
    if (key + kLead < keys.end) loader.CopyNext(SharedAddress(ring[stage]), guard);
    CpAsyncCommit();
    stage = stage + 1 < S::kStages ? stage + 1 : 0;
    if (key < keys.begin) continue;
    CpAsyncWait<S::kStages - 1>();
    __syncwarp();  // Every lane's copies have landed.
    rows.Attend(ring[stage], key, plan.has_extras);
    __syncwarp();  // Every lane has read the stage that is filled next.
  }
  rows.Finish(loader.MetBadPage());
}

template <typename S>
__global__ void __launch_bounds__(kMaxBlockWarps* kWarpSize)
    DecodeKernel(const __grid_constant__ Attention::Args args, const __grid_constant__ Plan plan,
                 SplitResults splits, IndexGuard guard) {
  extern __shared__ __align__(128) char decode_shared[];
  auto& ring = reinterpret_cast<typename S::Ring*>(decode_shared)[threadIdx.y];
  const auto column_number = static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  const auto worker = static_cast<int>(blockIdx.y);
  const Column column(args, column_number);
  typename S::Loader loader(args, plan, column.kv_head);
  if (column_number == 0) PrefetchIndices(args, worker * kWarpSize + static_cast<int>(threadIdx.x));
  if (plan.guesses_keys) PrefetchFirstKeys<S::kBytes>(args, plan, worker, column.kv_head);
  WaitForPreviousKernel();

  // Of the sequences that start in a worker only the last can be split, so either number names it.
  const bool lists_by_worker = args.batch > gridDim.y;
  const bool lists_sequences = column_number == 0 && threadIdx.x == 0;
  if (lists_sequences && lists_by_worker && gridDim.y > 1) splits.sequence(worker).num_parts = 0;
  Piece piece;
  for (Pieces<CheckedSequences> pieces(args, plan, worker); pieces.Next(piece);) {
    const Sequence& sequence = piece.sequence;
    const auto number = [&] {
      return lists_by_worker ? pieces.first_worker() : static_cast<int>(sequence.index);
    };
    if (column.first_query < sequence.num_queries) {
      loader.Begin(piece);
      // Any earlier, the next kernel's blocks would crowd onto the first multiprocessors to come
      // free, and its prefetches would delay the first loads of this one.
      AllowNextKernel();
      typename S::Rows rows(args, sequence, column);
      Walk<S>(plan, piece.keys, loader, rows, ring, guard);
      if (piece.is_first && piece.is_last) {
        rows.WriteOutput();
      } else {
        // Adding its number keeps a sequence's parts apart from those of the one before it.
        rows.WritePart(splits, worker + number());
      }
    }
    if (!lists_sequences || !piece.is_first) continue;
    guard.Report(sequence.bad);
    if (gridDim.y == 1) continue;
    splits.sequence(number()) = {sequence, worker + number(), pieces.last_worker() - worker + 1};
  }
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
                  size_t ring_bytes) {
  constexpr int kFewQueries = 16, kFewTiles = 64;  // The tiles of one multiprocessor.
  constexpr size_t kReservedBytes = 1024;          // By the system, for each block.
  const bool is_long =
      args.kv_dtype != args.dtype || args.batch * args.max_queries > kFewQueries ||
      args.batch * MostTiles(args) * num_columns > int64_t{kFewTiles} * device.multiprocessors;
  const auto fitting = device.shared_bytes_per_block / (ring_bytes + kReservedBytes);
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

template <typename S>
bool Decode(const Context& context, const Attention::Args& args) {
  const DeviceFacts& device = FactsOf(context);
  const int num_columns =
      args.num_kv_heads * CeilDiv(args.max_queries * args.group_size(), kTileRows);
  const Warps warps = ChooseWarps(device, args, num_columns, sizeof(typename S::Ring));
  const int num_workers =
      CountWorkers(args, warps.per_multiprocessor * device.multiprocessors / num_columns);
  const bool has_only_lengths =
      !args.query_offsets && !args.key_offsets && !args.kv_entry_ids && !args.left_pads;
  const Plan plan{Divisor(num_workers), Divisor(args.kv_tokens), has_only_lengths,
                  !attention::OnlyScales(args), has_only_lengths && device.overlaps_launches};

  SplitResults splits;
  if (num_workers > 1) {
    const auto num_sequences = static_cast<int>(Min<int64_t>(args.batch, num_workers));
    splits = SplitResults(args, S::kDim, num_sequences, num_workers + num_sequences - 1);
  }
  const Scratch scratch(context, splits.size_bytes());
  splits.PlaceAt(scratch.data());
  Launch(context, DecodeKernel<S>,
         {dim3(num_columns / warps.per_block, num_workers), dim3(kWarpSize, warps.per_block),
          warps.per_block * sizeof(typename S::Ring)},
         args, plan, splits, IndexGuard(context));
  if (num_workers > 1) MergeSplits(context, args, splits);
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
                               Attention::Feature::kMask, attention::kFinishing),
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
         HasRowsOf(kChunkBytes, args.q, args.dtype, args.head_dim) &&
         HasRowsOf(sizeof(uint32_t), args.out, args.dtype, args.value_dim) &&
         IsLoadable(args, args.k, args.head_dim) && IsLoadable(args, args.v, args.value_dim);
}

}  // namespace infini::ops::gpu
