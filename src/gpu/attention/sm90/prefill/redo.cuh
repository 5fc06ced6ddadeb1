#pragma once

// A row of the Hopper prefill kernel that ends with a NaN may have it from a value that it does not
// see: hidden_nans.h tells how. Its warp computes it again in fp32, skipping the hidden keys. This
// is slow, but it spares every call the launch of a second kernel.

#include <cstdint>

#include "gpu/attention/sm90/prefill/params.cuh"
#include "gpu/attention/split.cuh"
#include "gpu/base/reduce.cuh"
#include "gpu/base/sm80/float8.cuh"
#include "gpu/base/sm90/ptx.cuh"
#include "primitives/attention/score.h"

namespace infini::ops::gpu::prefill {

// Elements `index` to `index + 3` of an array of 16-bit or 8-bit floats.
__device__ __forceinline__ Quad LoadQuad(const void* data, DataType dtype, int64_t index) {
  uint2 pairs;
  if (dtype == DataType::kFloat16 || dtype == DataType::kBFloat16) {
    pairs = static_cast<const uint2*>(data)[index >> 2];
  } else {
    const uint32_t bytes = static_cast<const uint32_t*>(data)[index >> 2];
    pairs = {WidenFloat8Pair<Half>(bytes, dtype), WidenFloat8Pair<Half>(bytes >> 16, dtype)};
  }
  Quad quad;
  if (dtype == DataType::kBFloat16) {
    Vector<BFloat16, Quad::kSize>{pairs}.ToFloats(quad.values);
  } else {
    Vector<Half, Quad::kSize>{pairs}.ToFloats(quad.values);
  }
  return quad;
}

// The lane's index, read here and now. Whatever rare code derives from `threadIdx` is worked out
// before the consumers' loop, and then takes registers all through it.
__device__ __forceinline__ int ReadLane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

template <typename Config>
class RowRedo {
 public:
  __device__ __forceinline__ RowRedo(const HopperParams& params, const HopperTile& tile, int row)
      : params_(params),
        args_(params.args),
        tile_(tile),
        row_in_block_(row),
        row_(params.tiling.RowAt(tile, row)) {}

  // The whole warp calls. A lane scores one key in 32, and sums one quad of the values in 32.
  __device__ __forceinline__ void Run() const {
    const attention::Sequence& sequence = tile_.sequence;
#pragma unroll 1
    for (int first_dim = 0; first_dim < args_.value_dim; first_dim += 32 * Quad::kSize) {
      const int dim = first_dim + ReadLane() * Quad::kSize;
      const PartialAttention result = Attend(min(dim, args_.value_dim - Quad::kSize));
      if (dim >= args_.value_dim) continue;
      if (tile_.parts == 1) {
        result.Store(args_, sequence.index, sequence.first_query + row_.query, row_.head,
                     tile_.kv_head, dim);
      } else {
        const int at = params_.parts.FirstRow(tile_, blockIdx.x) + row_in_block_;
        params_.parts.quads(at)[dim / Quad::kSize] = result.quad;
        if (dim == 0) params_.parts.softmax(at) = result.softmax;
      }
    }
  }

 private:
  __device__ __forceinline__ Quad Load(const attention::Operand& operand, DataType dtype,
                                       int64_t index) const {
    constexpr DataType kHalfType =
        std::is_same_v<typename Config::Value, Half> ? DataType::kFloat16 : DataType::kBFloat16;
    return LoadQuad(operand.data, Config::kWidensValues ? dtype : kHalfType, index);
  }

  __device__ __forceinline__ PartialAttention Attend(int dim) const {
    const attention::KeyRange visible = args_.VisibleKeys(tile_.sequence, row_.query);
    const int begin = Uniform(max(visible.begin, tile_.keys.begin));
    const int end = Uniform(min(visible.end, tile_.keys.end));
    PartialAttention all = PartialAttention::Empty();
#pragma unroll 1
    for (int first = begin; first < end; first += 32) {
      const int key = first + ReadLane();
      const attention::KeyPlace place = args_.Locate(tile_.sequence, min(key, end - 1));
      const float score = key < end && !place.bad ? Score(key, place) : attention::kNoScore;
      SoftmaxState state = {fmaxf(all.softmax.max, WarpReduce(score, Max())), 0.0F};
      const float factor = state.Add(all.softmax), weight = state.WeightOf(score);
      all.softmax = {state.max, state.sum + WarpReduce(weight, Sum())};
      for (float& sum : all.quad.values) sum *= factor;

      const int64_t value_offset = args_.v.Offset(place.entry, place.token, tile_.kv_head);
#pragma unroll 1
      for (unsigned seen = __ballot_sync(kAllLanes, score != attention::kNoScore); seen != 0;
           seen &= seen - 1) {
        const int lane = __ffs(static_cast<int>(seen)) - 1;
        const Quad value =
            Load(args_.v, args_.kv_dtype, __shfl_sync(kAllLanes, value_offset, lane) + dim);
        const float lane_weight = __shfl_sync(kAllLanes, weight, lane);
#pragma unroll
        for (int i = 0; i < Quad::kSize; ++i) all.quad.values[i] += lane_weight * value.values[i];
      }
      if (__any_sync(kAllLanes, isnan(all.softmax.sum))) break;  // So is every sum, for good.
    }
    return all;
  }

  __device__ __forceinline__ float Score(int key, const attention::KeyPlace& place) const {
    const attention::Sequence& sequence = tile_.sequence;
    const int64_t q = args_.q.Offset(sequence.index, sequence.first_query + row_.query, row_.head);
    const int64_t k = args_.k.Offset(place.entry, place.token, tile_.kv_head);
    float score[1] = {};
#pragma unroll 1
    for (int dim = 0; dim < args_.head_dim; dim += Quad::kSize) {
      const Quad left = Load(args_.q, args_.q_dtype, q + dim);
      const Quad right = Load(args_.k, args_.kv_dtype, k + dim);
#pragma unroll
      for (int i = 0; i < Quad::kSize; ++i) score[0] += left.values[i] * right.values[i];
    }
    if constexpr (!Config::kScored) return score[0] * args_.scale;
    attention::ApplyScore<AttentionMath>(
        score, args_, attention::ScaleOf(args_, tile_.kv_head),
        [&](int /*i*/) { return args_.alibi_slopes.At(sequence.index, row_.head, 0); },
        [&](int /*i*/) { return static_cast<float>(row_.query + sequence.diagonal - key); });
    if (!Config::kTakesMasks || args_.mask.data == nullptr) return score[0];
    const int64_t at = args_.mask.Offset(sequence.index, row_.query, row_.head) + key;
    return args_.mask_dtype == DataType::kBool
               ? attention::Masked(score[0], static_cast<const uint8_t*>(args_.mask.data)[at])
               : attention::Masked(score[0], LoadFloat(args_.mask.data, args_.mask_dtype, at));
  }

  const HopperParams& params_;
  const Attention::Args& args_;
  const HopperTile& tile_;
  const int row_in_block_;
  const QueryHead row_;
};

}  // namespace infini::ops::gpu::prefill
