// Attention for a few queries per sequence, which is bound by reading K and V.
//
// A block is one warp. It is one worker (see decode_schedule.cuh) for one column: 16 rows of one KV
// head. The columns of a worker run side by side and so read adjacent memory. Each has a `cp.async`
// ring and a softmax of its own. It writes the output of a sequence that it has to itself, and
// otherwise leaves its part for `MergeSplits`.

#include "gpu/nvidia/decode_attention.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/strided.h"
#include "gpu/attention_split.cuh"
#include "gpu/index_guard.h"
#include "gpu/launch.h"
#include "gpu/nvidia/decode_loader.cuh"
#include "gpu/nvidia/decode_rows.cuh"
#include "gpu/nvidia/decode_schedule.cuh"
#include "gpu/nvidia/ptx.cuh"
#include "gpu/scratch.h"

namespace infini::ops::gpu {
namespace decode {
namespace {

using attention::KeyRange;
using attention::Max;
using attention::Min;
using attention::Sequence;

constexpr int kMaxQueries = 16;
constexpr int kMaxRows = 64;
constexpr int kMaxDim = 256;
constexpr int kRingBytes = 16 * 1024;

template <typename T, int kElementBytes, int kPaddedDim>
struct Shape {
  using Loader = TileLoader<kElementBytes, kPaddedDim>;
  using Rows = QueryRows<T, kElementBytes, kPaddedDim>;
  static constexpr int kDim = kPaddedDim;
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
__global__ void __launch_bounds__(kWarpSize)
    DecodeKernel(const __grid_constant__ Attention::Args args, const __grid_constant__ Plan plan,
                 SplitResults splits, IndexGuard guard) {
  __shared__ alignas(128) typename S::Ring ring;
  const auto worker = static_cast<int>(blockIdx.y);
  const Column column(args, static_cast<int>(blockIdx.x));
  typename S::Loader loader(args, plan, column.kv_head);
  if (blockIdx.x == 0) PrefetchIndices(args, worker * kWarpSize + static_cast<int>(threadIdx.x));
  WaitForPreviousKernel();
  // Any earlier, the blocks of the merge would crowd onto the first multiprocessors to come free.
  AllowNextKernel();

  // Of the sequences that start in a worker only the last can be split, so either number names it.
  const bool lists_by_worker = args.batch > gridDim.y;
  const bool is_clerk = blockIdx.x == 0 && threadIdx.x == 0;
  if (is_clerk && lists_by_worker && gridDim.y > 1) splits.sequence(worker).num_parts = 0;
  Piece piece;
  for (Pieces pieces(args, plan, worker); pieces.Next(piece);) {
    const Sequence& sequence = piece.sequence;
    const auto number = [&] {
      return lists_by_worker ? pieces.first_worker() : static_cast<int>(sequence.index);
    };
    if (column.first_query < sequence.num_queries) {
      loader.Begin(piece);
      typename S::Rows rows(args, sequence, column);
      Walk<S>(plan, piece.keys, loader, rows, ring, guard);
      if (piece.is_first && piece.is_last) {
        rows.WriteOutput();
      } else {
        // Adding its number keeps a sequence's slots apart from those of the one before it.
        rows.WritePart(splits, worker + number());
      }
    }
    if (!is_clerk || !piece.is_first) continue;
    Report(guard, sequence.bad);
    if (gridDim.y == 1) continue;
    splits.sequence(number()) = {sequence, worker + number(), pieces.last_worker() - worker + 1};
  }
}

// Four warps keep 64 KB in flight, which saturates an H100's memory and leaves the fewest parts to
// merge. Eight hide the widening of fp8 (1.3x on an H200). They also fill a multiprocessor, so that
// a large merge before them cannot push them all onto half of the device (1.5x).
int WarpsPerMultiprocessor(const DeviceFacts& device, const Attention::Args& args,
                           size_t ring_bytes) {
  constexpr int kFewQueries = 16;
  constexpr size_t kReservedBytes = 1024;  // By the system, for each block.
  const bool wants_more =
      args.kv_dtype != args.dtype || args.batch * args.max_queries > kFewQueries;
  const auto fitting = device.shared_bytes_per_block / (ring_bytes + kReservedBytes);
  return Min(wants_more && ring_bytes <= kRingBytes ? 8 : 4, static_cast<int>(fitting));
}

// If it costs few workers, their number is rounded so that equal sequences start where a worker
// does, or so that the parts of a lone sequence are whole trips of the merge.
int CountWorkers(const Attention::Args& args, int room) {
  const int most_keys = Min(args.max_keys, args.window_left + args.max_queries);
  const int64_t most_tiles = args.batch * Max(CeilDiv(most_keys, kTileKeys), 1);
  const int64_t limit = std::clamp<int64_t>(room, 1, most_tiles);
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
  const int warps = WarpsPerMultiprocessor(device, args, sizeof(typename S::Ring));
  const int num_workers = CountWorkers(args, warps * device.multiprocessors / num_columns);
  const Plan plan{
      Divisor(num_workers), Divisor(args.kv_tokens),
      !args.query_offsets && !args.key_offsets && !args.kv_entry_ids && !args.left_pads,
      args.softcap > 0 || args.alibi_slopes.data != nullptr || args.mask.data != nullptr};

  SplitResults splits;
  if (num_workers > 1) {
    const auto num_sequences = static_cast<int>(Min<int64_t>(args.batch, num_workers));
    splits = SplitResults(args, S::kDim, num_sequences, num_workers + num_sequences - 1);
  }
  const Scratch scratch(context, splits.size_bytes());
  splits.PlaceAt(scratch.data());
  Launch(context, DecodeKernel<S>, {dim3(num_columns, num_workers), kWarpSize}, args, plan, splits,
         IndexGuard(context, nullptr));
  if (num_workers > 1) MergeSplits(context, args, splits);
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
  return args.dtype == DataType::kFloat16 ? DecodeWithQuery<Half>(context, args)
                                          : DecodeWithQuery<BFloat16>(context, args);
}

INFINI_OPS_GPU_KERNEL(Attention, DecodeAttention, Level::kSm80);

// Whether every row is made of whole, aligned runs of `bytes`.
bool HasRowsOf(int bytes, const attention::Operand& operand, DataType dtype, int num_dims) {
  const auto run_dims = static_cast<int64_t>(bytes / kDataTypeToSize.at(dtype));
  const int64_t steps =
      operand.entry_stride | operand.token_stride | operand.head_stride | num_dims;
  return operand.dim_stride == 1 && num_dims <= kMaxDim && steps % run_dims == 0 &&
         reinterpret_cast<uintptr_t>(operand.data) % bytes == 0;
}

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
  const bool takes_mask = args.mask.data == nullptr || args.mask_dtype == DataType::kBool ||
                          args.mask_dtype == DataType::kFloat32 || args.mask_dtype == args.dtype;
  // Tiles are numbered in an `int`, whatever the lengths turn out to be.
  const bool has_few_tiles = args.batch <= (1 << 30) / TilesFor(static_cast<int>(args.capacity()));
  return has_few_rows && takes_mask && has_few_tiles && args.dtype != DataType::kFloat32 &&
         HasRowsOf(kChunkBytes, args.q, args.dtype, args.head_dim) &&
         HasRowsOf(sizeof(uint32_t), args.out, args.dtype, args.value_dim) &&
         IsLoadable(args, args.k, args.head_dim) && IsLoadable(args, args.v, args.value_dim);
}

}  // namespace infini::ops::gpu
