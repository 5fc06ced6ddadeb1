#pragma once

// The arithmetic of the fp32 kernel, and the shared memory that it works from.

#include <cmath>
#include <cstdint>

#include "core/strided.h"
#include "gpu/attention/general/row.cuh"
#include "gpu/attention/sm80/float32/split_tf32.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"
#include "gpu/base/sm80/ptx.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::float32 {

inline constexpr int kThreads = 128;
inline constexpr int kTileRows = 64;
inline constexpr int kBlockKeys = 32;
inline constexpr int kRunDims = 32;  // Heads are padded with zeros to a multiple of this.

// Shared memory: the tile's queries, a block of keys, and a slice of their values. The strides keep
// the loads of a quarter of a warp in different banks.
struct Layout {
  explicit Layout(const Attention::Args& args)
      : key_dims(RoundUp(args.head_dim, kRunDims)),
        value_dims(RoundUp(attention::Min(args.value_dim, general::kSliceDims), kRunDims)) {}

  INFINI_OPS_HOST_DEVICE int key_stride() const { return key_dims + 16; }
  INFINI_OPS_HOST_DEVICE int value_stride() const { return value_dims + 4; }

  size_t size_bytes() const {
    return ((kTileRows + kBlockKeys) * key_stride() + kBlockKeys * value_stride()) * sizeof(float);
  }

  int key_dims;
  int value_dims;
};

// A warp has 16 of the rows, and its lane `4 * g + t` rows `g` and `g + 8` of those. The values
// arrive during the scores, and the next keys during the output.
class RowTile {
 public:
  __device__ __forceinline__ RowTile(const Attention::Args& args, const general::Item& item,
                                     const Layout& layout, const IndexGuard& guard)
      : args_(args), item_(item), layout_(layout), guard_(guard) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] = general::RowOf(args, item, first_row_ + g_ + 8 * half);
      softmax_[half] = SoftmaxState::Empty();
      const general::Row& row = rows_[half];
      const float* query = args.q.Row<const float>(item.sequence.index,
                                                   item.sequence.first_query + row.query, row.head);
      CopyRow(q_ + (first_row_ + g_ + 8 * half) * layout.key_stride(), layout.key_dims, query,
              row.exists ? args.head_dim : 0);
    }
  }

  __device__ __forceinline__ void Attend(attention::KeyRange keys) {
    const bool has_rows = __any_sync(kAllLanes, rows_[0].exists);
    StartKeys(keys.begin, keys.end);
    for (int first_key = keys.begin; first_key < keys.end; first_key += kBlockKeys) {
      float scores[2][kLaneKeys];
      AwaitCopies();
      StartValues();
      if (has_rows) MultiplyByKeys(scores);
      AwaitCopies();
      StartKeys(first_key + kBlockKeys, keys.end);
      if (!has_rows) continue;
      const float rescales[] = {UpdateSoftmax(0, scores[0], first_key),
                                UpdateSoftmax(1, scores[1], first_key)};
      MultiplyByValues(scores, rescales);
    }
    CpAsyncWait<0>();
  }

  // Whether any of this lane's results is NaN. The whole block calls.
  __device__ __forceinline__ bool Finish(const general::Plan& plan, const SplitResults& splits) {
    const bool has_bad_page = __syncthreads_or(has_bad_page_) != 0;
    bool has_nan = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      SoftmaxState state{softmax_[half].max, WarpReduce<4>(softmax_[half].sum, Sum())};
      if (has_bad_page) state = SoftmaxState::OfBadRow();
      // One copy of the store's code for all quads keeps the kernel within the instruction cache.
      Quad quads[2 * kRuns];
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) quads[i] = outputs_[half][i];
#pragma unroll 1
      for (int i = 0; i < layout_.value_dims / kRunDims * 2; ++i) {
#pragma unroll
        for (const float value : quads[i].values) has_nan |= isnan(value);
        const int dim = item_.first_dim + i / 2 * kRunDims + (2 * t_ + i % 2) * Quad::kSize;
        general::StoreResult(args_, plan, splits, item_, rows_[half], dim, {state, quads[i]});
      }
    }
    return has_nan;
  }

 private:
  static constexpr int kKeyTiles = kBlockKeys / 8;
  static constexpr int kLaneKeys = 2 * kKeyTiles;
  static constexpr int kRuns = general::kSliceDims / kRunDims;
  static_assert(kThreads == 4 * kBlockKeys && general::kTileKeys % kBlockKeys == 0);

  __device__ __forceinline__ static Quad LoadQuad(const float* from) {
    return *reinterpret_cast<const Quad*>(from);
  }

  // Four lanes copy `dims` elements, and pad them with zeros.
  __device__ __forceinline__ void CopyRow(float* to, int padded_dims, const float* from,
                                          int dims) const {
#pragma unroll 2
    for (int dim = Quad::kSize * t_; dim < padded_dims; dim += 4 * Quad::kSize) {
      CpAsync16(SharedAddress(to + dim), from + dim, dim < dims);
    }
    CpAsyncCommit();
  }

  // Also shows that every warp is done with the other block.
  __device__ __forceinline__ static void AwaitCopies() {
    CpAsyncWait<0>();
    __syncthreads();
  }

  __device__ __forceinline__ void StartKeys(int first_key, int end_key) {
    if (first_key >= end_key) return;
    const int key = first_key + own_key_;
    const auto place = key < end_key ? args_.Locate(item_.sequence, key) : attention::KeyPlace{};
    guard_.Report(place.bad);
    has_bad_page_ |= static_cast<bool>(place.bad);
    has_key_ = key < end_key && !place.bad;
    value_ = args_.v.Row<const float>(place.entry, place.token, item_.kv_head) + item_.first_dim;
    CopyRow(k_ + own_key_ * layout_.key_stride(), layout_.key_dims,
            args_.k.Row<const float>(place.entry, place.token, item_.kv_head),
            has_key_ ? args_.head_dim : 0);
  }

  __device__ __forceinline__ void StartValues() const {
    CopyRow(v_ + own_key_ * layout_.value_stride(), layout_.value_dims, value_,
            has_key_ ? args_.value_dim - item_.first_dim : 0);
  }

  // A dot product may take its terms in any order, so each lane takes whole quads of Q and K.
  __device__ __forceinline__ void MultiplyByKeys(float (&scores)[2][kLaneKeys]) const {
    const int stride = layout_.key_stride();
    const float* const q = q_ + (first_row_ + g_) * stride + Quad::kSize * t_;
    const float* const k = k_ + g_ * stride + Quad::kSize * t_;
    SplitSums sums[kKeyTiles];
#pragma unroll 2
    for (int dim = 0; dim < layout_.key_dims; dim += 4 * Quad::kSize) {
      const Quad upper = LoadQuad(q + dim), lower = LoadQuad(q + 8 * stride + dim);
      Quad keys[kKeyTiles];
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile)
        keys[tile] = LoadQuad(k + 8 * tile * stride + dim);
#pragma unroll
      for (int i = 0; i < Quad::kSize; i += 2) {
        const LeftFragment queries(
            {upper.values[i], lower.values[i], upper.values[i + 1], lower.values[i + 1]});
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
          sums[tile].Add(queries, RightFragment({keys[tile].values[i], keys[tile].values[i + 1]}));
        }
      }
    }
#pragma unroll
    for (int c = 0; c < kLaneKeys; ++c) {
      scores[0][c] = sums[c / 2][c % 2];
      scores[1][c] = sums[c / 2][2 + c % 2];
    }
  }

  // Turns a row's products into weights, and gives the factor on its output so far.
  __device__ __forceinline__ float UpdateSoftmax(int half, float (&scores)[kLaneKeys],
                                                 int first_key) {
    general::Score(scores, args_, item_, rows_[half],
                   [&](int c) { return first_key + 2 * t_ + c / 2 * 8 + c % 2; });
    float max = softmax_[half].max;
#pragma unroll
    for (const float score : scores) max = fmaxf(max, score);
    SoftmaxState raised{WarpReduce<4>(max, Max()), 0.0F};
#pragma unroll
    for (float& score : scores) {
      score = raised.WeightOf(score);
      raised.sum += score;
    }
    const float rescale = raised.Add(softmax_[half]);
    softmax_[half] = raised;
    return rescale;
  }

  // A lane's two weights in a tile of keys stand for depths `t` and `t + 4`. Element `i` of its
  // quad of a value is column `g` of product `i`, so that its results are whole quads too.
  __device__ __forceinline__ void MultiplyByValues(const float (&weights)[2][kLaneKeys],
                                                   const float (&rescales)[2]) {
    const int stride = layout_.value_stride();
    LeftFragment p[kKeyTiles];
#pragma unroll
    for (int c = 0; c < kLaneKeys; c += 2) {
      p[c / 2] = LeftFragment({weights[0][c], weights[1][c], weights[0][c + 1], weights[1][c + 1]});
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run * kRunDims >= layout_.value_dims) break;
      SplitSums sums[Quad::kSize];
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) {
        const float* const v =
            v_ + (8 * tile + 2 * t_) * stride + run * kRunDims + Quad::kSize * g_;
        const Quad even = LoadQuad(v), odd = LoadQuad(v + stride);
#pragma unroll
        for (int i = 0; i < Quad::kSize; ++i) {
          sums[i].Add(p[tile], RightFragment({even.values[i], odd.values[i]}));
        }
      }
#pragma unroll
      for (int place = 0; place < 4; ++place) {
        Quad& output = outputs_[place / 2][2 * run + place % 2];
#pragma unroll
        for (int i = 0; i < Quad::kSize; ++i) {
          output.values[i] = fmaf(output.values[i], rescales[place / 2], sums[i][place]);
        }
      }
    }
  }

  const Attention::Args& args_;
  const general::Item& item_;
  const Layout& layout_;
  const IndexGuard& guard_;
  float* const q_ = DynamicSharedMemory<float>();
  float* const k_ = q_ + kTileRows * layout_.key_stride();
  float* const v_ = k_ + kBlockKeys * layout_.key_stride();
  const int first_row_ = static_cast<int>(threadIdx.x / 32 * 16);
  const int g_ = static_cast<int>(threadIdx.x % 32 / 4);
  const int t_ = static_cast<int>(threadIdx.x % 4);
  const int own_key_ = static_cast<int>(threadIdx.x / 4);  // The one of a block that it copies.
  const float* value_ = nullptr;
  bool has_key_ = false;
  bool has_bad_page_ = false;
  general::Row rows_[2];
  SoftmaxState softmax_[2];  // The sums cover only this lane's keys until `Finish`.
  Quad outputs_[2][2 * kRuns] = {};
};

}  // namespace infini::ops::gpu::float32
