#pragma once

// The arithmetic of the decode kernel: one warp, 16 query rows, 16 keys at a time.

#include <cuda_fp8.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "gpu/attention_split.cuh"
#include "gpu/nvidia/decode_loader.cuh"
#include "gpu/nvidia/ptx.cuh"
#include "ops/attention.h"

namespace infini::ops::gpu::decode {

constexpr int kTileRows = 16;

// The rows of a sequence are its (query, head) pairs within one KV head.
struct RowName {
  __device__ RowName(int row, int kv_head, int group_size)
      : query(row / group_size), head(kv_head * group_size + row % group_size) {}

  int query;
  int head;
};

// Where a warp leaves its result for the block to merge.
template <int kDim>
struct WarpResult {
  struct Row {
    Quad quads[kDim / Quad::kSize];
    SoftmaxWeight weight;  // Also the padding that keeps rows out of one another's banks.
  };

  __device__ PartialAttention Read(int row, int quad) const {
    return {rows[row].weight, rows[row].quads[quad]};
  }

  Row rows[kTileRows];
};

// The running softmax of 16 rows, in the fragments of `Mma`: lane `4 * g + t` has rows `g` and
// `g + 8`, its two "halves".
template <typename T, int kElementBytes, int kDim>
class QueryRows {
 public:
  using Layout = TileLayout<kElementBytes, kDim>;

  __device__ QueryRows(const Attention::Args& args, const attention::Sequence& sequence,
                       int kv_head, const RowName (&names)[2])
      : args_(args), scale_(args.scale * (kIsFp8 ? args.k_scale.At(0, kv_head, 1.0F) : 1.0F)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [query, head] = names[half];
      const bool exists = query < sequence.num_queries;
      visible_[half] = exists ? args.VisibleKeys(sequence, query) : attention::KeyRange{};
      center_[half] = query + sequence.diagonal;
      slope_[half] = args.alibi_slopes.At(sequence.index, head, 0.0F);
      mask_row_[half] = args.mask.Offset(sequence.index, query, head);
      weights_[half] = {-INFINITY, 0.0F};
      LoadQuery(half, args.q.Row<const T>(sequence.index, sequence.first_query + query, head),
                exists ? args.head_dim : 0);
    }
  }

  // Adds the tile in `stage`, which starts at `first_key`.
  __device__ void Attend(const char* stage, int first_key) {
    float biases[2][4];  // Like the scores: by group of 8 keys, then as in `Mma`.
    FindBiases(first_key, biases);
    float scores[2][4] = {};
    MultiplyByKeys(stage, scores);
    uint32_t p[4];
    UpdateSoftmax(scores, biases, p);
    const uint32_t seen[] = {SeenKeys(biases[0]), SeenKeys(biases[1])};
    MultiplyByValues(SharedAddress(stage), p, seen);
  }

  __device__ void Finish(bool is_bad, int num_rows, WarpResult<kDim>& result) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      SoftmaxWeight weight = weights_[half];
      weight.sum += __shfl_xor_sync(kAllLanes, weight.sum, 1);
      weight.sum += __shfl_xor_sync(kAllLanes, weight.sum, 2);
      if (g_ + 8 * half >= num_rows) continue;
      auto& row = result.rows[g_ + 8 * half];
      if (t_ == 0) row.weight = is_bad ? SoftmaxWeight::OfBadRow() : weight;
#pragma unroll
      for (int n = 0; n < kDim / 8; n += 2) {
        const float* first = &outputs_[n][2 * half];
        const float* second = &outputs_[n + 1][2 * half];
        if constexpr (kIsFp8) {
          row.quads[2 * n + t_] = {{first[0], second[0], first[1], second[1]}};
        } else {
          auto* pairs = reinterpret_cast<float2*>(row.quads + 2 * n);
          pairs[t_] = {first[0], first[1]};
          pairs[4 + t_] = {second[0], second[1]};
        }
      }
    }
  }

 private:
  static constexpr bool kIsFp8 = kElementBytes == 1;
  static constexpr int kStepsPerChunk = Layout::kChunkDims / 4;
  static constexpr float kLog2E = 1.4426950408889634F;

  // A dot product may take its terms in any order. Lane `t` takes whole chunks `t`, `t + 4`, ... of
  // K, and the same dimensions of Q, so that both come in loads of 16 bytes.
  __device__ void LoadQuery(int half, const T* row, int num_dims) {
#pragma unroll
    for (int step = 0; step < kDim / 16; step += 2) {
      const int chunk = step / kStepsPerChunk * 4 + t_;
      const int dim = chunk * Layout::kChunkDims + step % kStepsPerChunk * 4;
      uint4 pairs = {};
      if (dim < num_dims) pairs = *reinterpret_cast<const uint4*>(row + dim);
      q_[step][half] = pairs.x;
      q_[step][half + 2] = pairs.y;
      q_[step + 1][half] = pairs.z;
      q_[step + 1][half + 2] = pairs.w;
    }
  }

  // The two fp8 numbers in the low half of `bytes`, as a pair of `T`. It is exact.
  __device__ uint32_t WidenPair(uint32_t bytes) const {
    const auto pair = static_cast<__nv_fp8x2_storage_t>(bytes);
    const uint32_t halves = args_.kv_dtype == DataType::kFloat8E4M3
                                ? BitCast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3))
                                : __byte_perm(bytes, 0, 0x1404);
    if constexpr (std::is_same_v<T, Half>) return halves;
    return PackPair<T>(ToFloat(Half{static_cast<uint16_t>(halves)}),
                       ToFloat(Half{static_cast<uint16_t>(halves >> 16)}));
  }

  // What is added to each score, or -inf for a hidden key.
  __device__ void FindBiases(int first_key, float (&biases)[2][4]) const {
    const auto key_of = [&](int i) { return first_key + 8 * (i / 4) + 2 * t_ + i % 2; };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 2 % 2;
      const float alibi = -slope_[half] * fabsf(static_cast<float>(center_[half] - key_of(i)));
      biases[i / 4][i % 4] = visible_[half].Contains(key_of(i)) ? alibi : -INFINITY;
    }
    if (args_.mask.data == nullptr) return;
    if (args_.mask_dtype == DataType::kBool) {
      AddMask<uint8_t>(key_of, biases);
    } else if (args_.mask_dtype == DataType::kFloat32) {
      AddMask<float>(key_of, biases);
    } else {
      AddMask<T>(key_of, biases);
    }
  }

  template <typename Mask, typename KeyOf>
  __device__ void AddMask(const KeyOf& key_of, float (&biases)[2][4]) const {
    Mask entries[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int64_t offset = mask_row_[i / 2 % 2] + key_of(i) * args_.mask.dim_stride;
      if (biases[i / 4][i % 4] != -INFINITY) {
        entries[i] = static_cast<const Mask*>(args_.mask.data)[offset];
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (std::is_same_v<Mask, uint8_t>) {
        if (entries[i] == 0) biases[i / 4][i % 4] = -INFINITY;
      } else {
        biases[i / 4][i % 4] += ToFloat(entries[i]);
      }
    }
  }

  // Which of this lane's two keys in a group some row sees, as a bit mask for their values. A hidden
  // value may be NaN, which a weight of zero would not remove.
  __device__ uint32_t SeenKeys(const float (&biases)[4]) const {
    const uint32_t same_keys = 0x11111111U << t_;
    const uint32_t first = __ballot_sync(kAllLanes, fmaxf(biases[0], biases[2]) != -INFINITY);
    const uint32_t second = __ballot_sync(kAllLanes, fmaxf(biases[1], biases[3]) != -INFINITY);
    return ((first & same_keys) != 0 ? 0xffffU : 0) | ((second & same_keys) != 0 ? 0xffff0000U : 0);
  }

  __device__ void MultiplyByKeys(const char* stage, float (&scores)[2][4]) const {
#pragma unroll
    for (int i = 0; i < Layout::kChunks / 4; ++i) {
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const uint4 chunk =
            *reinterpret_cast<const uint4*>(stage + Layout::Offset(8 * group + g_, 4 * i + t_));
        const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int step = 0; step < kStepsPerChunk; ++step) {
          const auto& q = q_[i * kStepsPerChunk + step];
          if constexpr (kIsFp8) {
            Mma<T>(scores[group], q, WidenPair(words[step]), WidenPair(words[step] >> 16));
          } else {
            Mma<T>(scores[group], q, words[2 * step], words[2 * step + 1]);
          }
        }
      }
    }
  }

  __device__ void UpdateSoftmax(float (&scores)[2][4], const float (&biases)[2][4], uint32_t (&p)[4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i / 4][i % 4] *= scale_;
    if (args_.softcap > 0.0F) {
      const float inverse = __fdividef(1.0F, args_.softcap);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        scores[i / 4][i % 4] = args_.softcap * tanhf(scores[i / 4][i % 4] * inverse);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float own[4];
      float max = weights_[half].max;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float bias = biases[i / 2][2 * half + i % 2];
        own[i] = bias == -INFINITY ? bias : scores[i / 2][2 * half + i % 2] + bias;
        max = fmaxf(max, own[i]);
      }
      max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, 1));
      max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, 2));

      const float rescale = Ex2((weights_[half].max - FiniteMax(max)) * kLog2E);
#pragma unroll
      for (float& score : own) score = Ex2((score - FiniteMax(max)) * kLog2E);
      weights_[half] = {max, weights_[half].sum * rescale + (own[0] + own[1]) + (own[2] + own[3])};
      p[half] = PackPair<T>(own[0], own[1]);
      p[half + 2] = PackPair<T>(own[2], own[3]);
#pragma unroll
      for (auto& output : outputs_) {
        output[2 * half] *= rescale;
        output[2 * half + 1] *= rescale;
      }
    }
  }

  __device__ void MultiplyByValues(uint32_t stage, const uint32_t (&p)[4], const uint32_t (&seen)[2]) {
    const int lane = 4 * g_ + t_;
#pragma unroll
    for (int first_chunk = 0; first_chunk < Layout::kChunks; first_chunk += 2) {
      uint32_t v[4];  // Keys 0 to 7 and 8 to 15 of one chunk, then of the next.
      LdMatrixTrans(v, stage + Layout::Offset(kTileKeys + lane % 16, first_chunk + lane / 16));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int chunk = first_chunk + i;
        v[2 * i] &= seen[0];
        v[2 * i + 1] &= seen[1];
        if constexpr (kIsFp8) {
          // The transpose moved pairs of bytes. Sort them into an even and an odd dimension.
          const uint32_t low = __byte_perm(v[2 * i], 0, 0x3120);
          const uint32_t high = __byte_perm(v[2 * i + 1], 0, 0x3120);
          Mma<T>(outputs_[2 * chunk], p, WidenPair(low), WidenPair(high));
          Mma<T>(outputs_[2 * chunk + 1], p, WidenPair(low >> 16), WidenPair(high >> 16));
        } else {
          Mma<T>(outputs_[chunk], p, v[2 * i], v[2 * i + 1]);
        }
      }
    }
  }

  const Attention::Args& args_;
  const float scale_;
  const int g_ = static_cast<int>(threadIdx.x) % kWarpSize / 4;
  const int t_ = static_cast<int>(threadIdx.x) % 4;
  attention::KeyRange visible_[2];
  int center_[2];
  float slope_[2];
  int64_t mask_row_[2];
  SoftmaxWeight weights_[2];  // The sums cover only this lane's keys until `Finish`.
  uint32_t q_[kDim / 16][4];
  float outputs_[kDim / 8][4] = {};
};

}  // namespace infini::ops::gpu::decode
