#pragma once

// Decoding: a few rows stream once over their keys, which are read where they lie. Products run
// along the head, and the softmax along a tile of keys.

#include <algorithm>

#include "cpu/attention/task_view.h"
#include "cpu/parallel.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// The softmax states of a few rows: each has its sums of values, its maximum and its weight.
class RowStates {
 public:
  RowStates(float* data, int value_dim) : data_(data), stride_(FloatsPerRow(value_dim)) {}

  static int64_t FloatsPerRow(int value_dim) { return RoundUp(value_dim, kLanes) + kLanes; }

  int64_t stride() const { return stride_; }
  float* sums(int64_t row) const { return data_ + row * stride_; }
  float& maximum(int64_t row) const { return sums(row)[stride_ - kLanes]; }
  float& weight(int64_t row) const { return sums(row)[stride_ - kLanes + 1]; }

  void Clear(int64_t row) const {
    std::fill_n(sums(row), stride_, 0.0F);
    maximum(row) = -kInfinity;
  }

  // Restates a row for a maximum that is at least `candidate`.
  void Raise(int64_t row, float candidate) const {
    if (!(candidate > maximum(row))) return;
    const Vector factor = Exp(Broadcast(maximum(row) - candidate));
    for (int64_t i = 0; i < stride_ - kLanes; i += kLanes)
      Store(sums(row) + i, Load(sums(row) + i) * factor);
    weight(row) *= factor[0];
    maximum(row) = candidate;
  }

  void Merge(int64_t row, int64_t other) const {
    Raise(row, maximum(other));
    const Vector factor = Exp(maximum(other) - Pivot(Broadcast(maximum(row))));
    for (int64_t i = 0; i < stride_ - kLanes; i += kLanes) {
      Store(sums(row) + i, Fma(Load(sums(other) + i), factor, Load(sums(row) + i)));
    }
    weight(row) += weight(other) * factor[0];
  }

 private:
  float* data_;
  int64_t stride_;
};

namespace few_rows {

inline constexpr int kTileKeys = 32;
inline constexpr int kRowsAtOnce = 4;

struct Tile {
  const char* keys[kTileKeys];
  const char* values[kTileKeys];
  int count;
};

// A head's rows lie too far apart for the hardware's prefetcher.
INFINI_OPS_SIMD_INLINE void PrefetchRow(const char* row, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(row + i, 0, 2);
}

// Lane `i` of the result is the sum of the lanes of `vectors[i]`, which are overwritten.
template <int kHalf = kLanes / 2>
INFINI_OPS_SIMD_INLINE Vector SumEach(Vector* vectors) {
  const IntVector is_upper = (LaneIndex() & kHalf) != 0;
#pragma GCC unroll 8
  for (int i = 0; i < kHalf; ++i) {
    const Vector a = vectors[i];
    const Vector b = vectors[i + kHalf];
    vectors[i] = Select(is_upper, b, a) + SwapLanes<kHalf>(Select(is_upper, a, b));
  }
  if constexpr (kHalf > 1) return SumEach<kHalf / 2>(vectors);
  return vectors[0];
}

// `products[row][key]`. Meanwhile it prefetches the keys and values of `next`.
template <typename T, int kRows>
void MultiplyKeys(const Tile& tile, const Tile& next, const float* queries, int head_dim,
                  int value_dim, float* products) {
  const int64_t query_stride = RoundUp(head_dim, kLanes);
  for (int first = 0; first < tile.count; first += kLanes) {
    Vector partial[kRows][kLanes];
    for (int lane = 0; lane < kLanes; lane += 2) {
      const T* keys[2];
      for (int k = 0; k < 2; ++k) {
        const int key = first + lane + k;
        keys[k] = reinterpret_cast<const T*>(tile.keys[std::min(key, tile.count - 1)]);
        if (key >= next.count) continue;
        PrefetchRow(next.keys[key], head_dim * sizeof(T));
        PrefetchRow(next.values[key], value_dim * sizeof(T));
      }
      Vector even[kRows] = {};
      Vector odd[kRows] = {};
      ForEachVector(head_dim, [&](int64_t i, int count) {
        const Vector a = LoadPartial(keys[0] + i, count);
        const Vector b = LoadPartial(keys[1] + i, count);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const Vector query = Load(queries + row * query_stride + i);
          even[row] = Fma(query, a, even[row]);
          odd[row] = Fma(query, b, odd[row]);
        }
      });
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        partial[row][lane] = even[row];
        partial[row][lane + 1] = odd[row];
      }
    }
    for (int64_t row = 0; row < kRows; ++row) {
      Store(products + row * kTileKeys + first, SumEach(partial[row]));
    }
  }
}

// `sums[row] += weights[row] @ values`, for `kVectors` vectors from column `first`.
template <typename T, int kRows, int kVectors>
INFINI_OPS_SIMD_INLINE void AddColumns(const Tile& tile, const float* weights, int64_t first,
                                       int lanes, float* sums, int64_t stride) {
  Vector added[kRows][kVectors] = {};
  for (int key = 0; key < tile.count; ++key) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      const Vector value =
          LoadPartial(reinterpret_cast<const T*>(tile.values[key]) + first + v * kLanes, lanes);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        added[row][v] = Fma(Broadcast(weights[row * kTileKeys + key]), value, added[row][v]);
      }
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
    float* sum = sums + i / kVectors * stride + first + i % kVectors * kLanes;
    Store(sum, Load(sum) + added[i / kVectors][i % kVectors]);
  }
}

template <typename T, int kRows>
void AddValues(const Tile& tile, const float* weights, int value_dim, float* sums, int64_t stride) {
  constexpr int kVectors = kLanes == 16 ? 4 : 2;  // What the registers hold.
  int first = 0;
  for (; first + kVectors * kLanes <= value_dim; first += kVectors * kLanes) {
    AddColumns<T, kRows, kVectors>(tile, weights, first, kLanes, sums, stride);
  }
  for (; first < value_dim; first += kLanes) {
    AddColumns<T, kRows, 1>(tile, weights, first, std::min(kLanes, value_dim - first), sums,
                            stride);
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
  const Vector pivot = Pivot(Broadcast(states.maximum(row)));
  Vector weight{};
  for (int i = 0; i < count; i += kLanes) {
    const Vector each = Exp(Load(products + i) - pivot);
    Store(products + i, each);
    weight += each;
  }
  states.weight(row) += ReduceSum(weight);
}

// Points `rows` at fp32 copies of themselves.
inline void WidenRows(const char** rows, int count, DataType dtype, int64_t stride, int size,
                      float* copies) {
  for (int i = 0; i < count; ++i, copies += RoundUp(size, kLanes)) {
    WidenRow(rows[i], dtype, stride, size, copies);
    rows[i] = reinterpret_cast<const char*>(copies);
  }
}

}  // namespace few_rows

inline void AttendWithFewRows(const TaskView& view, const RowStates& states) {
  using namespace few_rows;  // NOLINT(google-build-using-namespace)
  const Attention::Args& args = view.args;
  const int rows = view.task.num_rows;
  const int64_t query_stride = RoundUp(args.head_dim, kLanes);
  const Scratch<float> queries(rows * query_stride);
  for (int row = 0; row < rows; ++row) {
    WidenRow(view.RowOf(args.q, args.dtype, row), args.dtype, args.q.dim_stride, args.head_dim,
             &queries[row * query_stride]);
    states.Clear(row);
  }

  const bool copies =
      args.kv_dtype != args.dtype || args.k.dim_stride != 1 || args.v.dim_stride != 1;
  const Scratch<float> widened(copies ? kTileKeys * (query_stride + states.stride()) : 0);
  const Functions* functions =
      DispatchFloat(copies ? DataType::kFloat32 : args.dtype,
                    [](auto zero) { return +kByRowCount<decltype(zero)>; });
  const auto locate = [&](Tile& tile, int first) {
    tile.count = std::clamp(view.task.keys.end - first, 0, kTileKeys);
    view.Locate(first, tile.count, tile.keys, tile.values);
  };

  static constexpr Tile kNothing{};
  Tile tiles[2];
  locate(tiles[0], view.task.keys.begin);
  const auto kv_size = static_cast<int64_t>(kDataTypeToSize.at(args.kv_dtype));
  for (int i = 0; i < tiles[0].count; ++i) {
    PrefetchRow(tiles[0].keys[i], args.head_dim * kv_size);
    PrefetchRow(tiles[0].values[i], args.value_dim * kv_size);
  }
  for (int first = view.task.keys.begin, turn = 0; tiles[turn].count > 0;
       first += kTileKeys, turn ^= 1) {
    Tile& tile = tiles[turn];
    locate(tiles[turn ^ 1], first + kTileKeys);
    if (!view.ReplaceHiddenValues(first, tile.count, tile.values)) continue;
    if (copies) {
      WidenRows(tile.keys, tile.count, args.kv_dtype, args.k.dim_stride, args.head_dim,
                widened.data());
      WidenRows(tile.values, tile.count, args.kv_dtype, args.v.dim_stride, args.value_dim,
                &widened[kTileKeys * query_stride]);
    }
    for (int row = 0; row < rows; row += kRowsAtOnce) {
      const int count = std::min(kRowsAtOnce, rows - row);
      float products[kRowsAtOnce][kTileKeys];
      functions[count - 1].multiply_keys(tile, row == 0 && !copies ? tiles[turn ^ 1] : kNothing,
                                         &queries[row * query_stride], args.head_dim,
                                         args.value_dim, &products[0][0]);
      for (int i = 0; i < count; ++i) Weigh(view, row + i, first, tile.count, states, products[i]);
      functions[count - 1].add_values(tile, &products[0][0], args.value_dim, states.sums(row),
                                      states.stride());
    }
  }
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
