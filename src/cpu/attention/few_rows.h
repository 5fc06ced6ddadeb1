#pragma once

// Decoding: a few rows stream once over their keys, which are read where they lie. Products run
// along the head, and the softmax along a tile of keys. A task's heads take turns within each tile,
// and each turn prefetches for the next.

#include <algorithm>
#include <type_traits>
#include <utility>

#include "cpu/attention/row_states.h"
#include "cpu/attention/task_view.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd/transpose.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

namespace few_rows {

inline constexpr int kTileKeys = 32;
inline constexpr int kRowsAtOnce = 4;

struct Tile {
  const char* keys[kTileKeys];
  const char* values[kTileKeys];
  int count;
  int first_key;
  int head;  // Counted from the task's first.
};

// A head's rows lie too far apart for the hardware's prefetcher.
INFINI_OPS_SIMD_INLINE void PrefetchBytes(const char* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(start + i, 0, 2);
}

// Brings rows to L2 a little at a time, since a burst of requests would stall the arithmetic.
class RowPrefetcher {
 public:
  RowPrefetcher(const char* const* rows, int count, int64_t row_bytes)
      : row_(rows), end_(rows + count), row_bytes_(row_bytes) {}

  INFINI_OPS_SIMD_INLINE void Advance(int64_t bytes) {
    if (row_ == end_) return;
    PrefetchBytes(*row_ + offset_, bytes);
    offset_ += bytes;
    if (offset_ < row_bytes_) return;
    offset_ = 0;
    ++row_;
  }

 private:
  const char* const* row_;
  const char* const* end_;
  int64_t row_bytes_;
  int64_t offset_ = 0;
};

// Puts what `LoadPair` gave back in the order of memory.
template <typename T, int... kLane>
INFINI_OPS_SIMD_INLINE void FromPairOrder(Vector* pair,
                                          std::integer_sequence<int, kLane...> /*all*/) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Vector even = pair[0];
    const Vector odd = pair[1];
    pair[0] = Shuffle<(kLane % 2 * kLanes + kLane / 2)...>(even, odd);
    pair[1] = Shuffle<(kLane % 2 * kLanes + (kLanes + kLane) / 2)...>(even, odd);
  }
}

// Widens a query to the order in which `MultiplyKeys` loads keys.
inline void LoadQuery(const TaskView& view, int row, bool in_pairs, float* query) {
  const Attention::Args& args = view.args;
  const char* source = view.RowOf(args.q, args.q_dtype, row);
  WidenRow(source, args.q_dtype, args.q.dim_stride, args.head_dim, query);
  for (int i = 0; in_pairs && i + 2 * kLanes <= args.head_dim; i += 2 * kLanes) {
    BFloat16 narrow[2 * kLanes];
    Store(narrow, Load(query + i));
    Store(narrow + kLanes, Load(query + i + kLanes));
    Vector pair[2];
    LoadPair(narrow, pair);
    Store(query + i, pair[0]);
    Store(query + i + kLanes, pair[1]);
  }
}

// `products[row][key]`. Meanwhile it prefetches the keys of `ahead`.
template <typename T, int kRows>
void MultiplyKeys(const Tile& tile, const Tile& ahead, const float* queries, int head_dim,
                  float* products) {
  const int64_t query_stride = RoundUp(head_dim, kLanes);
  RowPrefetcher prefetcher(ahead.keys, ahead.count, head_dim * sizeof(T));
  for (int first = 0; first < tile.count; first += kLanes) {
    Vector partial[kRows][kLanes];
    for (int lane = 0; lane < kLanes; lane += 2) {
      const auto key = [&](int k) {
        return reinterpret_cast<const T*>(tile.keys[std::min(first + lane + k, tile.count - 1)]);
      };
      const T* const keys[2] = {key(0), key(1)};
      Vector even[kRows] = {};
      Vector odd[kRows] = {};
      const auto add = [&](int64_t i, Vector a, Vector b) {
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const Vector query = Load(queries + row * query_stride + i);
          even[row] = Fma(query, a, even[row]);
          odd[row] = Fma(query, b, odd[row]);
        }
      };
      int64_t i = 0;
      for (; i + 2 * kLanes <= head_dim; i += 2 * kLanes) {
        prefetcher.Advance(4 * kLanes * sizeof(T));
        Vector a[2], b[2];
        LoadPair(keys[0] + i, a);
        LoadPair(keys[1] + i, b);
        add(i, a[0], b[0]);
        add(i + kLanes, a[1], b[1]);
      }
      for (; i < head_dim; i += kLanes) {
        prefetcher.Advance(4 * kLanes * sizeof(T));
        const auto count = static_cast<int>(std::min<int64_t>(kLanes, head_dim - i));
        add(i, LoadPartial(keys[0] + i, count), LoadPartial(keys[1] + i, count));
      }
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        partial[row][lane] = even[row];
        partial[row][lane + 1] = odd[row];
      }
    }
    for (int64_t row = 0; row < kRows; ++row) {
      Store(products + row * kTileKeys + first, ReduceEach<Plus>(partial[row]));
    }
  }
}

inline constexpr int kColumnVectors = kLanes == 16 ? 4 : 2;  // What the registers hold.

// `sums[row] += weights[row] @ values`, from column `first`: whole pairs of vectors, or `lanes`.
template <typename T, int kRows, int kVectors>
INFINI_OPS_SIMD_INLINE void AddColumns(const Tile& tile, RowPrefetcher& prefetcher,
                                       const float* weights, int64_t first, int lanes, float* sums,
                                       int64_t stride) {
  Vector added[kRows][kVectors] = {};
  for (int key = 0; key < tile.count; ++key) {
    prefetcher.Advance(kColumnVectors * kLanes * sizeof(T));
    const T* const source = reinterpret_cast<const T*>(tile.values[key]) + first;
    Vector values[kVectors];
    if constexpr (kVectors == 1) values[0] = LoadPartial(source, lanes);
#pragma GCC unroll 2
    for (int64_t v = 0; v + 1 < kVectors; v += 2) LoadPair(source + v * kLanes, values + v);
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vector& sum = added[i / kVectors][i % kVectors];
      sum = Fma(Broadcast(weights[i / kVectors * kTileKeys + key]), values[i % kVectors], sum);
    }
  }
  constexpr int kSums = kRows * kVectors;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSums; ++i) {
    Vector* const vector = &added[i / kVectors][i % kVectors];
    if (kVectors > 1 && i % 2 == 0)
      FromPairOrder<T>(vector, std::make_integer_sequence<int, kLanes>{});
    float* sum = sums + i / kVectors * stride + first + i % kVectors * kLanes;
    Store(sum, Load(sum) + *vector);
  }
}

// Meanwhile it prefetches the values of `ahead`.
template <typename T, int kRows>
void AddValues(const Tile& tile, const Tile& ahead, const float* weights, int value_dim,
               float* sums, int64_t stride) {
  RowPrefetcher prefetcher(ahead.values, ahead.count, value_dim * sizeof(T));
  int first = 0;
  for (; first + kColumnVectors * kLanes <= value_dim; first += kColumnVectors * kLanes) {
    AddColumns<T, kRows, kColumnVectors>(tile, prefetcher, weights, first, kLanes, sums, stride);
  }
  for (; first < value_dim; first += kLanes) {
    AddColumns<T, kRows, 1>(tile, prefetcher, weights, first, std::min(kLanes, value_dim - first),
                            sums, stride);
  }
}

struct Functions {
  decltype(&MultiplyKeys<float, 1>) multiply_keys;
  decltype(&AddValues<float, 1>) add_values;
};

template <typename T>
inline constexpr Functions kByRowCount[kRowsAtOnce] = {{MultiplyKeys<T, 1>, AddValues<T, 1>},
                                                       {MultiplyKeys<T, 2>, AddValues<T, 2>},
                                                       {MultiplyKeys<T, 3>, AddValues<T, 3>},
                                                       {MultiplyKeys<T, 4>, AddValues<T, 4>}};

inline const Functions* FunctionsFor(DataType dtype) {
  if (dtype == DataType::kFloat8E4M3) return kByRowCount<Float8E4M3>;
  return DispatchFloat(dtype, [](auto zero) { return +kByRowCount<decltype(zero)>; });
}

// Else each tile is first widened to fp32. That pays for fp8 once several passes read the tile.
inline bool ReadsInPlace(const Attention::Args& args, int rows) {
  if (args.k.dim_stride != 1 || args.v.dim_stride != 1) return false;
  return args.kv_dtype == args.dtype ||
         (args.kv_dtype == DataType::kFloat8E4M3 && rows <= kRowsAtOnce);
}

// Turns one row's products into the weights of its values.
inline void Weigh(const TaskView& view, int row, int first_key, int count, const RowStates& states,
                  float* products) {
  float bias[kTileKeys] = {};
  if (view.args.mask.data != nullptr) view.LoadMask(row, first_key, count, bias);
  const int position = view.Query(row) + view.sequence.diagonal;
  const bool is_plain = view.IsPlain();
  const Vector slope = Broadcast(is_plain ? 0 : view.Slope(row));
  Vector largest = Broadcast(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    const IntVector distance = LaneIndex() + (first_key + i - position);
    const Vector product = Load(products + i);
    Vector score =
        is_plain ? product * view.scale : view.Score(product, distance, slope, Load(bias + i));
    score =
        Select(view.IsInWindow(distance) & (LaneIndex() < count - i), score, Broadcast(-kInfinity));
    Store(products + i, score);
    largest = Max(score, largest);
  }
  states.Raise(row, ReduceMax(largest));
  const Vector pivot = Broadcast(attention::Pivot(states.softmax(row).max));
  Vector weight{};
  for (int i = 0; i < count; i += kLanes) {
    const Vector each = Exp(Load(products + i) - pivot);
    Store(products + i, each);
    weight += each;
  }
  states.softmax(row).sum += ReduceSum(weight);
}

// Points `rows` at fp32 copies of themselves. Meanwhile it prefetches those of `ahead`.
inline void WidenRows(const char** rows, int count, const char* const* ahead, int ahead_count,
                      DataType dtype, int64_t stride, int size, float* copies) {
  const auto row_bytes = static_cast<int64_t>(size * kDataTypeToSize.at(dtype));
  for (int i = 0; i < count; ++i, copies += RoundUp(size, kLanes)) {
    if (i < ahead_count) PrefetchBytes(ahead[i], row_bytes);
    WidenRow(rows[i], dtype, stride, size, copies);
    rows[i] = reinterpret_cast<const char*>(copies);
  }
}

inline void WidenTile(const Attention::Args& args, Tile& tile, const Tile& ahead, float* copies) {
  WidenRows(tile.keys, tile.count, ahead.keys, ahead.count, args.kv_dtype, args.k.dim_stride,
            args.head_dim, copies);
  if (KeysHoldValues(args)) {
    std::copy_n(tile.keys, tile.count, tile.values);
    return;
  }
  WidenRows(tile.values, tile.count, ahead.values, ahead.count, args.kv_dtype, args.v.dim_stride,
            args.value_dim, copies + int64_t{kTileKeys} * RoundUp(args.head_dim, kLanes));
}

// Gives a task's tiles in order: every head's for some keys, then those for the next keys.
class TileWalk {
 public:
  explicit TileWalk(const TaskView& view)
      : view_(view),
        element_bytes_(static_cast<int64_t>(kDataTypeToSize.at(view.args.kv_dtype))),
        first_key_(view.task.keys.begin) {}

  // Past the end, `tile.count` is 0.
  void Next(Tile& tile) {
    if (head_ == 0) {
      first_head_.count = std::clamp(view_.task.keys.end - first_key_, 0, kTileKeys);
      view_.Locate(first_key_, first_head_.count, first_head_.keys, first_head_.values);
    }
    const int64_t key_offset = head_ * view_.args.k.head_stride * element_bytes_;
    const int64_t value_offset = head_ * view_.args.v.head_stride * element_bytes_;
    for (int i = 0; i < first_head_.count; ++i) {
      tile.keys[i] = first_head_.keys[i] + key_offset;
      tile.values[i] = first_head_.values[i] + value_offset;
    }
    tile.count = first_head_.count;
    tile.first_key = first_key_;
    tile.head = head_;
    if (++head_ < view_.task.num_kv_heads) return;
    head_ = 0;
    first_key_ += kTileKeys;
  }

  void Prefetch(const Tile& tile) const {
    for (int i = 0; i < tile.count; ++i) {
      PrefetchBytes(tile.keys[i], view_.args.head_dim * element_bytes_);
      PrefetchBytes(tile.values[i], view_.args.value_dim * element_bytes_);
    }
  }

 private:
  const TaskView& view_;
  const int64_t element_bytes_;
  int first_key_;
  int head_ = 0;
  Tile first_head_{};
};

}  // namespace few_rows

// `states` is `[head][row]`.
inline void AttendWithFewRows(const TaskView& first_view, const RowStates& states) {
  using namespace few_rows;  // NOLINT(google-build-using-namespace)
  TileWalk walk(first_view);
  Tile tiles[2];
  walk.Next(tiles[0]);
  walk.Prefetch(tiles[0]);

  const Attention::Args& args = first_view.args;
  const int rows = first_view.task.num_rows;
  const bool copies = !ReadsInPlace(args, rows);
  const DataType dtype = copies ? DataType::kFloat32 : args.kv_dtype;
  const Functions* functions = FunctionsFor(dtype);
  const int all_rows = first_view.task.num_kv_heads * rows;
  const int64_t query_stride = RoundUp(args.head_dim, kLanes);
  const Scratch<float> queries(all_rows * query_stride);
  for (int i = 0; i < all_rows; ++i) {
    LoadQuery(first_view.ForHead(i / rows), i % rows, dtype == DataType::kBFloat16,
              &queries[i * query_stride]);
    states.Clear(i);
  }

  static constexpr Tile kNothing{};
  static constexpr char kZeros[attention::kMaxHeadDim * sizeof(float)] = {};
  const Scratch<float> widened(copies ? kTileKeys * (query_stride + states.stride()) : 0);
  for (int turn = 0; tiles[turn].count > 0; turn ^= 1) {
    Tile& tile = tiles[turn];
    Tile& next = tiles[turn ^ 1];
    walk.Next(next);
    if (copies) WidenTile(args, tile, next, widened.data());
    const TaskView view = first_view.ForHead(tile.head);
    if (!view.ReplaceHiddenValues(tile.first_key, tile.count, tile.values, kZeros)) continue;
    const int64_t first_row = int64_t{tile.head} * rows;
    const RowStates own = states.From(first_row);
    for (int row = 0; row < rows; row += kRowsAtOnce) {
      const int count = std::min(kRowsAtOnce, rows - row);
      const Tile& ahead = row == 0 && !copies ? next : kNothing;
      float products[kRowsAtOnce][kTileKeys];
      functions[count - 1].multiply_keys(tile, ahead, &queries[(first_row + row) * query_stride],
                                         args.head_dim, &products[0][0]);
      for (int i = 0; i < count; ++i) {
        Weigh(view, row + i, tile.first_key, tile.count, own, products[i]);
      }
      functions[count - 1].add_values(tile, ahead, &products[0][0], args.value_dim, own.sums(row),
                                      own.stride());
    }
  }
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
