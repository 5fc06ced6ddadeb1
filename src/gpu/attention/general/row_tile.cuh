#pragma once

// The arithmetic of the general kernel: both products and the softmax between them.

#include <cmath>
#include <cstdint>

#include "core/float_formats.h"
#include "gpu/attention/general/row.cuh"
#include "gpu/attention/general/schedule.cuh"
#include "gpu/attention/general/shared_tiles.cuh"
#include "gpu/attention/softmax_state.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/base/reduce.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::general {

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
      softmax_[r] = SoftmaxState::Empty();
      const int64_t offset = args.q.Offset(
          item.sequence.index, item.sequence.first_query + rows_[r].query, rows_[r].head);
      if (x_ == 0) shared.q_offsets[y_ + kSide * r] = rows_[r].exists ? offset : kNoRow;
    }
    if (threadIdx.x == 0) shared.has_bad_page = 0;
    __syncthreads();
  }

  __device__ void Attend(attention::KeyRange keys, const IndexGuard& guard) {
    for (int first_key = keys.begin; first_key < keys.end; first_key += kTileKeys) {
      const int num_keys = attention::Min(kTileKeys, keys.end - first_key);
      LocateKeys(first_key, num_keys, guard);
      float scores[kThreadRows][kThreadKeys] = {};
      MultiplyByKeys(scores);
      UpdateSoftmax(scores, first_key);
      MultiplyByValues(num_keys);
    }
  }

  __device__ void Finish(const Plan& plan, const SplitResults& splits) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      softmax_[r].sum = WarpReduce<kSide>(softmax_[r].sum, Sum());
      if (shared_.has_bad_page != 0) softmax_[r] = SoftmaxState::OfBadRow();
#pragma unroll
      for (int c = 0; c < kThreadQuads; ++c) {
        const int dim = item_.first_dim + (x_ + kSide * c) * Quad::kSize;
        StoreResult(args_, plan, splits, item_, rows_[r], dim, {softmax_[r], outputs_[r][c]});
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
      q.Fill(args_.q, args_.q_dtype, shared_.q_offsets, dim, args_.head_dim);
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
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      Score(scores[r], args_, item_, rows_[r], [&](int c) { return first_key + x_ + kSide * c; });
      float max = softmax_[r].max;
#pragma unroll
      for (const float score : scores[r]) max = fmaxf(max, score);
      SoftmaxState raised{WarpReduce<kSide>(max, Max()), 0.0F};
      const float rescale = raised.Add(softmax_[r]);
      softmax_[r] = raised;
#pragma unroll
      for (int c = 0; c < kThreadKeys; ++c) {
        const float p = scores[r][c] == -INFINITY ? -0.0F : raised.WeightOf(scores[r][c]);
        softmax_[r].sum += p;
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
  SoftmaxState softmax_[kThreadRows];  // The sums cover only this thread's keys until `Finish`.
  Quad outputs_[kThreadRows][kThreadQuads] = {};
};

}  // namespace infini::ops::gpu::general
