// Attention for a few queries per sequence, which is bound by reading K and V.
//
// A block is one worker (see decode_schedule.cuh) for one column: 16 rows of one KV head. The
// columns of a worker run side by side and so read adjacent memory. Each warp takes every fourth
// tile through a `cp.async` ring of its own, with no block barrier until a sequence ends. The block
// then merges its warps, and either writes the output or, if the sequence goes on in other workers,
// leaves its part for `MergeSplits`.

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

template <typename Query, int kKvBytes, int kPaddedDim, int kW = 4, int kRing = 24>
struct Shape {
  using T = Query;
  static constexpr int kWarps = kW;
  static constexpr int kElementBytes = kKvBytes;
  static constexpr int kDim = kPaddedDim;
  static constexpr int kStageBytes = TileLayout<kElementBytes, kDim>::kStageBytes;
  static constexpr int kStages = Max(kRing * 1024 / kStageBytes, 2);

  union WarpMemory {
    char ring[kStages][kStageBytes];
    WarpResult<kDim> result;
  };
};

// The rows that a block looks after, in whichever sequence.
struct Column {
  __device__ explicit Column(const Attention::Args& args)
      : kv_head(static_cast<int>(blockIdx.x) % args.num_kv_heads),
        first_row(static_cast<int>(blockIdx.x) / args.num_kv_heads * kTileRows),
        group_size(args.group_size()) {}

  __device__ RowName Name(int row) const { return {first_row + row, kv_head, group_size}; }

  __device__ int RowsIn(const Sequence& sequence) const {
    return Min(sequence.num_queries * group_size - first_row, kTileRows);
  }

  int kv_head;
  int first_row;
  int group_size;
};

// One warp's tiles of `keys`.
template <typename S>
__device__ void AttendInWarp(const Attention::Args& args, const Sequence& sequence,
                             const Column& column, const RowName (&names)[2], KeyRange keys,
                             typename S::WarpMemory& memory, const IndexGuard& guard) {
  constexpr int kStep = S::kWarps * kTileKeys;
  constexpr int kLead = (S::kStages - 1) * kStep;
  const int first_key = keys.begin + static_cast<int>(threadIdx.x) / kWarpSize * kTileKeys;
  TileLoader<S::kElementBytes, S::kDim> loader(args, sequence, column.kv_head, keys.end);
  loader.Seek(first_key);
  QueryRows<typename S::T, S::kElementBytes, S::kDim> rows(args, sequence, column.kv_head, names);

  int stage = 0;
#pragma unroll 1
  for (int key = first_key; key < keys.end + kLead; key += kStep) {
    if (key < keys.end) {
      loader.Copy(SharedAddress(memory.ring[stage]));
      loader.Seek(key + kStep);
    }
    CpAsyncCommit();
    stage = stage + 1 < S::kStages ? stage + 1 : 0;
    if (key - kLead < first_key) continue;
    CpAsyncWait<S::kStages - 1>();
    __syncwarp();  // Every lane's copies have landed.
    rows.Attend(memory.ring[stage], key - kLead);
    __syncwarp();  // Every lane has read the stage that is filled next.
  }
  rows.Finish(loader.ReportBadPages(guard), column.RowsIn(sequence), memory.result);
}

// Merges the warps' results into the output, or into `slot` if that is not negative.
template <typename S>
__device__ void MergeWarps(const Attention::Args& args, const Sequence& sequence,
                           const Column& column, const typename S::WarpMemory* memory,
                           const SplitResults& splits, int slot) {
  constexpr int kQuads = S::kDim / Quad::kSize;
  const int quad = static_cast<int>(threadIdx.x) % kQuads;
  if (quad * Quad::kSize >= args.value_dim) return;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x) / kQuads; row < column.RowsIn(sequence);
       row += S::kWarps * kWarpSize / kQuads) {
    PartialAttention parts[S::kWarps];
#pragma unroll
    for (int warp = 0; warp < S::kWarps; ++warp) parts[warp] = memory[warp].result.Read(row, quad);
    const PartialAttention merged = PartialAttention::Merge(parts);
    const auto [query, head] = column.Name(row);
    if (slot >= 0) {
      splits.Write(slot, query * args.num_heads + head, quad, merged);
    } else {
      merged.Store(args, sequence.index, sequence.first_query + query, head, column.kv_head,
                   quad * Quad::kSize);
    }
  }
}

template <typename S>
__global__ void __launch_bounds__(S::kWarps* kWarpSize)
    DecodeKernel(const __grid_constant__ Attention::Args args, SplitResults splits,
                 IndexGuard guard) {
  auto* memory = DynamicSharedMemory<typename S::WarpMemory>();
  const int worker = static_cast<int>(blockIdx.y);
  const int num_workers = static_cast<int>(gridDim.y);
  const Column column(args);
  const int row = static_cast<int>(threadIdx.x) % kWarpSize / 4;
  const RowName names[] = {column.Name(row), column.Name(row + 8)};
  const bool is_clerk = blockIdx.x == 0 && threadIdx.x == 0;
  // Of the sequences that start in a worker only the last can be split, so either number names it.
  const bool lists_by_worker = args.batch > num_workers;

  AllowNextKernel();
  WaitForPreviousKernel();
  if (is_clerk && lists_by_worker && num_workers > 1) splits.sequence(worker).num_parts = 0;
  const Share share = FindShare(args, worker, num_workers, S::kWarps);

  int64_t next_begin = share.sequence_begin;
#pragma unroll 1
  for (int64_t index = share.sequence; index < args.batch && next_begin < share.begin + share.size;
       ++index) {
    const Sequence sequence = args.Resolve(index);
    const KeyRange visible = args.VisibleKeys(sequence);
    const int num_tiles = TilesFor(visible.end - visible.begin);
    const int64_t begin = next_begin;
    next_begin += num_tiles + kGapTiles;
    if (begin + num_tiles <= share.begin) continue;

    const auto first_tile = static_cast<int>(Max<int64_t>(share.begin - begin, 0));
    const auto end_tile =
        static_cast<int>(Min<int64_t>(share.begin + share.size - begin, num_tiles));
    if (column.RowsIn(sequence) > 0) {
      const KeyRange keys{visible.begin + first_tile * kTileKeys,
                          Min(visible.begin + end_tile * kTileKeys, visible.end)};
      AttendInWarp<S>(args, sequence, column, names, keys, memory[threadIdx.x / kWarpSize], guard);
    }

    // Adding the first worker's number keeps two sequences that share a worker in different slots.
    const auto size = static_cast<int>(Min<int64_t>(share.size, num_tiles));
    const int first_worker = worker - CeilDiv(first_tile, size);
    const int num_parts = 1 + CeilDiv(num_tiles - end_tile, size) + worker - first_worker;
    if (is_clerk && first_tile == 0) {
      Report(guard, sequence.bad);
      if (num_workers > 1) {
        splits.sequence(lists_by_worker ? worker : index) = {
            index, sequence.first_query, sequence.num_queries, 2 * worker, num_parts};
      }
    }
    __syncthreads();
    MergeWarps<S>(args, sequence, column, memory, splits,
                  num_parts > 1 ? first_worker + worker : -1);
    __syncthreads();
  }
}

int Knob(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : otherwise;
}

int WorkersFor(const Attention::Args& args, int64_t num_columns, int num_sms, int min_tiles) {
  const int64_t window = int64_t{args.window_left} + args.max_queries;
  const int tiles = TilesFor(static_cast<int>(Min<int64_t>(args.max_keys, window)));
  const int64_t total = args.batch * (tiles + kGapTiles) - kGapTiles;
  const int64_t fitting = Knob("DECODE_BLOCKS", num_sms) / num_columns;
  return static_cast<int>(std::clamp<int64_t>(fitting, 1, CeilDiv<int64_t>(total, min_tiles)));
}

template <typename S>
bool Run(const Context& context, const Attention::Args& args) {
  constexpr size_t kSharedBytes = S::kWarps * sizeof(typename S::WarpMemory);
  const DeviceFacts& device = FactsOf(context);
  if (kSharedBytes > device.shared_bytes_per_block) return false;

  const int num_columns =
      args.num_kv_heads * CeilDiv(args.max_queries * args.group_size(), kTileRows);
  const int num_workers = WorkersFor(args, num_columns, device.multiprocessors, S::kWarps);
  SplitResults splits;
  if (num_workers > 1) {
    const auto num_sequences = static_cast<int>(Min<int64_t>(args.batch, num_workers));
    splits = SplitResults(args, num_sequences, num_sequences > 1 ? 2 * num_workers : num_workers);
  }
  const Scratch scratch(context, splits.size_bytes());
  splits.PlaceAt(scratch.data());
  Launch(context, DecodeKernel<S>,
         {dim3(num_columns, num_workers), S::kWarps * kWarpSize, kSharedBytes}, args, splits,
         IndexGuard(context, nullptr));
  if (num_workers > 1 && Knob("DECODE_MERGE", 1)) MergeSplits(context, args, splits);
  return true;
}

template <typename T>
bool RunWithQuery(const Context& context, const Attention::Args& args) {
  const int dim = Max(args.head_dim, args.value_dim);
  if (args.kv_dtype != args.dtype) {
    return dim <= 128 ? Run<Shape<T, 1, 128>>(context, args) : Run<Shape<T, 1, 256>>(context, args);
  }
  if (dim <= 64) return Run<Shape<T, 2, 64>>(context, args);
  if constexpr (std::is_same_v<T, BFloat16>) {
    const int variant = dim <= 128 ? Knob("DECODE_SHAPE", 0) : 0;
    if (variant == 1) return Run<Shape<T, 2, 128, 8, 16>>(context, args);
    if (variant == 2) return Run<Shape<T, 2, 128, 4, 16>>(context, args);
    if (variant == 3) return Run<Shape<T, 2, 128, 4, 32>>(context, args);
  }
  return dim <= 128 ? Run<Shape<T, 2, 128>>(context, args) : Run<Shape<T, 2, 256>>(context, args);
}

bool DecodeAttention(const Context& context, const Attention::Args& args) {
  if (!DecodeAccepts(args)) return false;
  return args.dtype == DataType::kFloat16 ? RunWithQuery<Half>(context, args)
                                          : RunWithQuery<BFloat16>(context, args);
}

INFINI_OPS_GPU_KERNEL(Attention, DecodeAttention, Level::kSm80);

// Whether every row is made of whole, aligned chunks.
bool HasChunkedRows(const attention::Operand& operand, DataType dtype, int num_dims) {
  const auto chunk_dims = static_cast<int64_t>(kChunkBytes / kDataTypeToSize.at(dtype));
  const int64_t steps = operand.entry_stride | operand.token_stride | operand.head_stride | num_dims;
  return operand.dim_stride == 1 && num_dims <= kMaxDim && steps % chunk_dims == 0 &&
         reinterpret_cast<uintptr_t>(operand.data) % kChunkBytes == 0;
}

}  // namespace
}  // namespace decode

bool DecodeAccepts(const Attention::Args& args) {
  const bool has_few_rows =
      args.max_queries == 1 || (args.max_queries <= decode::kMaxQueries &&
                                int64_t{args.max_queries} * args.group_size() <= decode::kMaxRows);
  const bool takes_mask = args.mask.data == nullptr || args.mask_dtype == DataType::kBool ||
                          args.mask_dtype == DataType::kFloat32 || args.mask_dtype == args.dtype;
  return has_few_rows && takes_mask && args.dtype != DataType::kFloat32 &&
         decode::HasChunkedRows(args.q, args.dtype, args.head_dim) &&
         decode::HasChunkedRows(args.k, args.kv_dtype, args.head_dim) &&
         decode::HasChunkedRows(args.v, args.kv_dtype, args.value_dim);
}

}  // namespace infini::ops::gpu
