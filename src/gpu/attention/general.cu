// Attention for any GPU, dtype, head size, layout and option, in fp32 arithmetic.
//
// The rows of a sequence are its (query, head) pairs within one KV head. A block owns a tile of
// those rows and a slice of the value dimension, and walks the keys 64 at a time. Both products are
// tiled through shared memory, where everything is already `float`. Its 16 x 16 threads each hold
// `kThreadRows` rows: 4 of their scores and 8 of their outputs. When there are too few tiles to
// fill the device, the keys are split over several blocks as well.

#include "primitives/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/float_formats.h"
#include "core/strided.h"
#include "gpu/attention/split.cuh"
#include "gpu/attention/spoiled_rows.h"
#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "gpu/base/scratch.h"

namespace infini::ops::gpu {
namespace {

using attention::KeyRange;
using attention::Min;
using attention::Sequence;

constexpr int kSide = 16;
constexpr int kThreads = kSide * kSide;
constexpr int kThreadKeys = 4;
constexpr int kTileKeys = kSide * kThreadKeys;
constexpr int kThreadQuads = 2;
constexpr int kSliceDims = kSide * kThreadQuads * Quad::kSize;
constexpr int kStepDims = 32;  // Of Q and K, staged at a time.
constexpr int kStepKeys = 32;  // Of V, staged at a time.
constexpr int64_t kNoRow = INT64_MIN;

// A block of floats whose rows are one quad longer than needed, against bank conflicts.
template <int kRows, int kColumns>
struct Panel {
  __device__ float& at(int row, int column) {
    return quads[row][column / Quad::kSize].values[column % Quad::kSize];
  }

  // Widens columns `first` and up of the rows at `offsets`. What does not exist becomes zeros.
  template <typename T>
  __device__ void Fill(const attention::Operand& source, const int64_t* offsets, int first,
                       int end) {
    constexpr int kRowsPerPass = kThreads / kColumns;
    const int column = static_cast<int>(threadIdx.x) % kColumns;
    const int first_row = static_cast<int>(threadIdx.x) / kColumns;
    const int64_t column_offset = (first + column) * source.dim_stride;
    T loaded[kRows / kRowsPerPass] = {};
#pragma unroll
    for (int i = 0; i < kRows / kRowsPerPass; ++i) {
      const int64_t offset = offsets[first_row + i * kRowsPerPass];
      if (offset != kNoRow && first + column < end) {
        loaded[i] = static_cast<const T*>(source.data)[offset + column_offset];
      }
    }
#pragma unroll
    for (int i = 0; i < kRows / kRowsPerPass; ++i) {
      at(first_row + i * kRowsPerPass, column) = ToFloat(loaded[i]);
    }
  }

  __device__ void Fill(const attention::Operand& source, DataType dtype, const int64_t* offsets,
                       int first, int end) {
    if (dtype == DataType::kFloat32) return Fill<float>(source, offsets, first, end);
    if (dtype == DataType::kBFloat16) return Fill<BFloat16>(source, offsets, first, end);
    if (dtype == DataType::kFloat16) return Fill<Half>(source, offsets, first, end);
    if (dtype == DataType::kFloat8E4M3) return Fill<Float8E4M3>(source, offsets, first, end);
    Fill<Float8E5M2>(source, offsets, first, end);
  }

  Quad quads[kRows][kColumns / Quad::kSize + 1];
};

template <int kRows>
struct SharedTiles {
  struct ScoreOperands {
    Panel<kRows, kStepDims> q;
    Panel<kTileKeys, kStepDims> k;
  };

  union {
    ScoreOperands operands;
    Panel<kStepKeys, kSliceDims> v;
  };
  Panel<kRows, kTileKeys> p;  // A hidden key has -0, which tells it from one that underflowed.
  int64_t q_offsets[kRows];
  int64_t k_offsets[kTileKeys];
  int64_t v_offsets[kTileKeys];
  int has_bad_page;
};

// How the work is cut up. `num_items` is the product of the other counts and the KV heads.
struct Plan {
  int64_t num_items;
  int64_t num_row_tiles;  // Of all sequences.
  int num_slices;
  int num_splits;
  bool redoes_spoiled_rows;  // And no others.
  NanAlarm* alarm;
};

// One block's share.
struct Item {
  Sequence sequence;
  int64_t first_row;
  int kv_head;
  int first_dim;
  int split;
};

// The first row tile of a ragged sequence. A spare tile for each keeps them apart without a scan.
__device__ int64_t FirstRaggedTile(const Attention::Args& args, int64_t sequence, int tile_rows) {
  const int64_t offset =
      Min(attention::Max<int64_t>(args.query_offsets.At(sequence), 0), args.query_tokens);
  return offset * args.group_size() / tile_rows + sequence;
}

__device__ Item FindItem(const Attention::Args& args, const Plan& plan, int64_t number,
                         int tile_rows, const IndexGuard& guard) {
  Item item;
  item.kv_head = static_cast<int>(number % args.num_kv_heads);
  number /= args.num_kv_heads;
  item.first_dim = static_cast<int>(number % plan.num_slices) * kSliceDims;
  number /= plan.num_slices;
  item.split = static_cast<int>(number % plan.num_splits);
  // Under a causal mask the last tiles are the longest, so they start first.
  const int64_t tile = plan.num_row_tiles - 1 - number / plan.num_splits;

  const int64_t tiles_per_sequence = plan.num_row_tiles / args.batch;
  int64_t index = tile / tiles_per_sequence;
  int64_t first_tile = index * tiles_per_sequence;
  if (args.query_offsets && plan.num_splits == 1) {
    index = 0;
    for (int64_t past = args.batch; past - index > 1;) {
      const int64_t middle = (index + past) / 2;
      (FirstRaggedTile(args, middle, tile_rows) <= tile ? index : past) = middle;
    }
    first_tile = FirstRaggedTile(args, index, tile_rows);
  }
  item.sequence = args.Resolve(index);
  item.first_row = (tile >= first_tile ? tile - first_tile : plan.num_row_tiles) * tile_rows;
  // By number, since the search may pass over a sequence whose offsets are out of order.
  if (threadIdx.x == 0 && tile < args.batch) guard.Report(args.Resolve(tile).bad);
  return item;
}

// The keys that this block walks: those its rows can see, or an equal part of them.
__device__ KeyRange KeysOf(const Attention::Args& args, const Plan& plan, const Item& item,
                           int tile_rows) {
  const int first = static_cast<int>(item.first_row / args.group_size());
  const int last = static_cast<int>((item.first_row + tile_rows - 1) / args.group_size());
  const KeyRange keys =
      args.VisibleKeys(item.sequence, first, Min(last, item.sequence.num_queries - 1));
  const int share = RoundUp(CeilDiv(keys.end - keys.begin, plan.num_splits), kTileKeys);
  const int begin = keys.begin + item.split * share;
  return {begin, attention::Max(begin, Min(begin + share, keys.end))};
}

struct Row {
  bool exists;
  int query;
  int head;
};

__device__ Row RowOf(const Attention::Args& args, const Item& item, int row_in_tile) {
  const int64_t row = item.first_row + row_in_tile;
  const int64_t query = row / args.group_size();
  const int head = static_cast<int>(row - query * args.group_size());
  return {query < item.sequence.num_queries, static_cast<int>(query),
          item.kv_head * args.group_size() + head};
}

// Turns a scaled product into a score, which is -inf if the key is hidden.
__device__ float Score(const Attention::Args& args, const Sequence& sequence, const Row& row,
                       int key, float scaled) {
  if (!row.exists || !args.VisibleKeys(sequence, row.query).Contains(key)) return -INFINITY;
  if (args.softcap > 0.0F) scaled = args.softcap * tanhf(scaled / args.softcap);
  if (args.alibi_slopes.data != nullptr) {
    const float distance = fabsf(static_cast<float>(row.query + sequence.diagonal - key));
    scaled -= args.alibi_slopes.At(sequence.index, row.head, 0.0F) * distance;
  }
  if (args.mask.data == nullptr) return scaled;
  const int64_t offset =
      args.mask.Offset(sequence.index, row.query, row.head) + key * args.mask.dim_stride;
  if (args.mask_dtype == DataType::kBool) {
    return static_cast<const uint8_t*>(args.mask.data)[offset] != 0 ? scaled : -INFINITY;
  }
  const float bias = LoadFloat(args.mask.data, args.mask_dtype, offset);
  return bias == -INFINITY ? -INFINITY : scaled + bias;
}

// A thread's part of a row tile: rows `y + 16 * r`, and keys and quads `x + 16 * c`.
template <int kThreadRows>
class RowTile {
 public:
  static constexpr int kRows = kSide * kThreadRows;

  __device__ RowTile(const Attention::Args& args, const Item& item, SharedTiles<kRows>& shared)
      : args_(args), item_(item), shared_(shared) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      rows_[r] = RowOf(args, item, y_ + kSide * r);
      weights_[r] = {-INFINITY, 0.0F};
      const int64_t offset = args.q.Offset(
          item.sequence.index, item.sequence.first_query + rows_[r].query, rows_[r].head);
      if (x_ == 0) shared.q_offsets[y_ + kSide * r] = rows_[r].exists ? offset : kNoRow;
    }
    if (threadIdx.x == 0) shared.has_bad_page = 0;
    __syncthreads();
  }

  __device__ void Attend(KeyRange keys, const IndexGuard& guard) {
    for (int first_key = keys.begin; first_key < keys.end; first_key += kTileKeys) {
      const int num_keys = Min(kTileKeys, keys.end - first_key);
      LocateKeys(first_key, num_keys, guard);
      float scores[kThreadRows][kThreadKeys] = {};
      MultiplyByKeys(scores);
      UpdateSoftmax(scores, first_key);
      MultiplyByValues(num_keys);
    }
  }

  __device__ void Finish(const Plan& plan, const SplitResults& splits) {
    const Sequence& sequence = item_.sequence;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      weights_[r].sum = WarpReduce<kSide>(weights_[r].sum, Sum());
      if (shared_.has_bad_page != 0) weights_[r] = SoftmaxWeight::OfBadRow();
#pragma unroll
      for (int c = 0; c < kThreadQuads; ++c) {
        const int dim = item_.first_dim + (x_ + kSide * c) * Quad::kSize;
        if (!rows_[r].exists || dim >= args_.value_dim) continue;
        const PartialAttention result{weights_[r], outputs_[r][c]};
        if (plan.num_splits == 1) {
          result.Store(args_, sequence.index, sequence.first_query + rows_[r].query, rows_[r].head,
                       item_.kv_head, dim);
        } else {
          const int slot = static_cast<int>(sequence.index) * plan.num_splits + item_.split;
          const int row = splits.RowOf(slot, rows_[r].query, rows_[r].head);
          splits.quads(row)[dim / Quad::kSize] = result.quad;
          if (dim == 0) splits.weight(row) = result.weight;
        }
      }
    }
    __syncthreads();
  }

 private:
  __device__ void LocateKeys(int first_key, int num_keys, const IndexGuard& guard) {
    const int key = static_cast<int>(threadIdx.x);
    if (key < kTileKeys) {
      attention::KeyPlace place;
      if (key < num_keys) place = args_.Locate(item_.sequence, first_key + key);
      guard.Report(place.bad);
      if (place.bad) atomicOr(&shared_.has_bad_page, 1);
      const bool exists = key < num_keys && !place.bad;
      const int head = item_.kv_head;
      shared_.k_offsets[key] = exists ? args_.k.Offset(place.entry, place.token, head) : kNoRow;
      shared_.v_offsets[key] = exists ? args_.v.Offset(place.entry, place.token, head) : kNoRow;
    }
    __syncthreads();
  }

  __device__ void MultiplyByKeys(float (&scores)[kThreadRows][kThreadKeys]) {
    auto& [q, k] = shared_.operands;
    for (int dim = 0; dim < args_.head_dim; dim += kStepDims) {
      q.Fill(args_.q, args_.dtype, shared_.q_offsets, dim, args_.head_dim);
      k.Fill(args_.k, args_.kv_dtype, shared_.k_offsets, dim, args_.head_dim);
      __syncthreads();
#pragma unroll 2
      for (int quad = 0; quad < kStepDims / Quad::kSize; ++quad) {
#pragma unroll
        for (int r = 0; r < kThreadRows; ++r) {
          const Quad query = q.quads[y_ + kSide * r][quad];
#pragma unroll
          for (int c = 0; c < kThreadKeys; ++c) {
            const Quad key = k.quads[x_ + kSide * c][quad];
#pragma unroll
            for (int i = 0; i < Quad::kSize; ++i) scores[r][c] += query.values[i] * key.values[i];
          }
        }
      }
      __syncthreads();
    }
  }

  __device__ void UpdateSoftmax(float (&scores)[kThreadRows][kThreadKeys], int first_key) {
    const float scale = args_.scale * args_.k_scale.At(0, item_.kv_head, 1.0F);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      float max = weights_[r].max;
#pragma unroll
      for (int c = 0; c < kThreadKeys; ++c) {
        const int key = first_key + x_ + kSide * c;
        scores[r][c] = Score(args_, item_.sequence, rows_[r], key, scores[r][c] * scale);
        max = fmaxf(max, scores[r][c]);
      }
      max = WarpReduce<kSide>(max, Max());
      const float rescale = Relative(weights_[r].max, max);
      weights_[r] = {max, weights_[r].sum * rescale};
#pragma unroll
      for (int c = 0; c < kThreadKeys; ++c) {
        const float p = scores[r][c] == -INFINITY ? -0.0F : Relative(scores[r][c], max);
        weights_[r].sum += p;
        shared_.p.at(y_ + kSide * r, x_ + kSide * c) = p;
      }
#pragma unroll
      for (int c = 0; c < kThreadQuads; ++c) {
#pragma unroll
        for (float& value : outputs_[r][c].values) value *= rescale;
      }
    }
  }

  __device__ void MultiplyByValues(int num_keys) {
    for (int first = 0; first < num_keys; first += kStepKeys) {
      shared_.v.Fill(args_.v, args_.kv_dtype, shared_.v_offsets + first, item_.first_dim,
                     args_.value_dim);
      __syncthreads();
#pragma unroll 1
      for (int key = 0; key < kStepKeys; key += Quad::kSize) {
        Quad p[kThreadRows];
#pragma unroll
        for (int r = 0; r < kThreadRows; ++r) {
          p[r] = shared_.p.quads[y_ + kSide * r][(first + key) / Quad::kSize];
        }
#pragma unroll
        for (int i = 0; i < Quad::kSize; ++i) AddValue(p, i, shared_.v.quads[key + i]);
      }
      __syncthreads();
    }
  }

  __device__ void AddValue(const Quad (&p)[kThreadRows], int key_in_quad, const Quad* value_row) {
#pragma unroll
    for (int c = 0; c < kThreadQuads; ++c) {
      const Quad value = value_row[x_ + kSide * c];
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        const float weight = p[r].values[key_in_quad];
        // A hidden value may be NaN, which a weight of zero would not remove.
        const bool is_visible = BitCast<uint32_t>(weight) != BitCast<uint32_t>(-0.0F);
#pragma unroll
        for (int i = 0; i < Quad::kSize; ++i) {
          float& output = outputs_[r][c].values[i];
          output = is_visible ? output + weight * value.values[i] : output;
        }
      }
    }
  }

  const Attention::Args& args_;
  const Item& item_;
  SharedTiles<kRows>& shared_;
  const int x_ = static_cast<int>(threadIdx.x) % kSide;
  const int y_ = static_cast<int>(threadIdx.x) / kSide;
  Row rows_[kThreadRows];
  SoftmaxWeight weights_[kThreadRows];  // The sums cover only this thread's keys until `Finish`.
  Quad outputs_[kThreadRows][kThreadQuads] = {};
};

// Whether this block's share of `out` holds a NaN. The whole block calls.
__device__ bool IsSpoiled(const Attention::Args& args, const Item& item, int tile_rows) {
  const int end_dim = Min(item.first_dim + kSliceDims, args.value_dim);
  bool has_nan = false;
  for (int r = static_cast<int>(threadIdx.x) / kSide; r < tile_rows; r += kSide) {
    const Row row = RowOf(args, item, r);
    if (!row.exists) break;
    const int64_t offset =
        args.out.Offset(item.sequence.index, item.sequence.first_query + row.query, row.head);
#pragma unroll 8
    for (int dim = item.first_dim + static_cast<int>(threadIdx.x) % kSide; dim < end_dim;
         dim += kSide) {
      const float value = LoadFloat(args.out.data, args.dtype, offset + dim * args.out.dim_stride);
      has_nan |= value != value;
    }
  }
  return __syncthreads_count(has_nan) != 0;
}

// The last block to get here has seen every other read the alarm.
__device__ void Clear(NanAlarm& alarm) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence();
  if (atomicAdd(&alarm.blocks_done, 1) + 1 == gridDim.x) alarm = {};
}

template <int kThreadRows>
__global__ void __launch_bounds__(kThreads, 2)
    AttentionKernel(Attention::Args args, Plan plan, SplitResults splits, IndexGuard guard) {
  constexpr int kRows = RowTile<kThreadRows>::kRows;
  __shared__ SharedTiles<kRows> shared;
  if (plan.redoes_spoiled_rows) AllowNextKernel();
  WaitForPreviousKernel();
  if (plan.alarm != nullptr && plan.alarm->is_raised == 0) return;
  for (int64_t number = blockIdx.x; number < plan.num_items; number += gridDim.x) {
    const Item item = FindItem(args, plan, number, kRows, guard);
    const Sequence& sequence = item.sequence;
    const bool is_first =
        item.first_row == 0 && item.kv_head == 0 && item.first_dim == 0 && item.split == 0;
    if (plan.num_splits > 1 && is_first && threadIdx.x == 0) {
      const int first_slot = static_cast<int>(sequence.index) * plan.num_splits;
      splits.sequence(sequence.index) = {sequence, first_slot, plan.num_splits};
    }
    if (!RowOf(args, item, 0).exists) continue;
    if (plan.redoes_spoiled_rows && !IsSpoiled(args, item, kRows)) continue;
    RowTile<kThreadRows> tile(args, item, shared);
    tile.Attend(KeysOf(args, plan, item, kRows), guard);
    tile.Finish(plan, splits);
  }
  if (plan.alarm != nullptr) Clear(*plan.alarm);
}

bool HasFewRows(const Attention::Args& args) {
  return int64_t{args.max_queries} * args.group_size() <= 2 * kSide;
}

auto KernelFor(const Attention::Args& args) {
  return HasFewRows(args) ? AttentionKernel<1> : AttentionKernel<4>;
}

// Splits the keys if that helps to make `room` items.
Plan MakePlan(const Attention::Args& args, int64_t room) {
  const int tile_rows = HasFewRows(args) ? RowTile<1>::kRows : RowTile<4>::kRows;
  const int64_t group = args.group_size();
  Plan plan{};
  plan.num_row_tiles = args.batch * CeilDiv<int64_t>(args.max_queries * group, tile_rows);
  plan.num_slices = CeilDiv(args.value_dim, kSliceDims);
  const int64_t columns = int64_t{args.num_kv_heads} * plan.num_slices;
  plan.num_splits = static_cast<int>(std::clamp<int64_t>(
      room / (plan.num_row_tiles * columns), 1, std::max(args.max_keys / (2 * kTileKeys), 1)));
  if (args.query_offsets && plan.num_splits == 1) {
    plan.num_row_tiles = args.query_tokens * group / tile_rows + args.batch;
  }
  plan.num_items = plan.num_row_tiles * columns * plan.num_splits;
  return plan;
}

bool GeneralAttention(const Context& context, const Attention::Args& args) {
  constexpr int64_t kBlocksToFillAnSm = 4;
  const Plan plan = MakePlan(args, kBlocksToFillAnSm * FactsOf(context).multiprocessors);
  SplitResults splits;
  if (plan.num_splits > 1) {
    const auto batch = static_cast<int>(args.batch);
    splits = SplitResults(args, args.value_dim, batch, batch * plan.num_splits);
  }
  const Scratch scratch(context, splits.size_bytes());
  splits.PlaceAt(scratch.data());
  Launch(context, KernelFor(args), {GridFor(plan.num_items), kThreads}, args, plan, splits,
         IndexGuard(context));
  if (plan.num_splits > 1) MergeSplits(context, args, splits);
  return true;
}

INFINI_OPS_GPU_KERNEL(Attention, GeneralAttention, Level::kPortable, Features());

}  // namespace

void RedoSpoiledRows(const Context& context, const Attention::Args& args, NanAlarm* alarm) {
  Plan plan = MakePlan(args, /*room=*/0);
  plan.redoes_spoiled_rows = true;
  plan.alarm = alarm;
  // No more blocks than start at once, since they nearly always have nothing to do.
  const int64_t blocks = Min<int64_t>(plan.num_items, 2 * FactsOf(context).multiprocessors);
  Launch(context, KernelFor(args), {GridFor(blocks), kThreads}, args, plan, {},
         IndexGuard(context));
}

}  // namespace infini::ops::gpu
