#pragma once

// The running softmax of 16 queries, whose scores and outputs a warp holds as tensor-core
// accumulators. Four lanes share two rows, 8 apart; each has two of every 8 columns.

#include <climits>
#include <cmath>
#include <cstdint>

#include "gpu/attention/softmax_state.cuh"
#include "gpu/base/fast_math.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

inline constexpr float kLn2 = 0.6931471805599453F;

// Which of the lane's two rows holds accumulator `i`.
__device__ constexpr int RowOf(int i) { return i / 2 % 2; }

// The column of accumulator `i`, counted from `LaneColumn`.
__device__ constexpr int ColumnOf(int i) { return i / 4 * 8 + i % 2; }

__device__ __forceinline__ int LaneRow(int row) { return threadIdx.x % 32 / 4 + 8 * row; }
__device__ __forceinline__ int LaneColumn() { return threadIdx.x % 4 * 2; }

// What one row of a tile computes. It is idle if its query lies past the end of the sequence.
struct QueryHead {
  int query;
  int head;
};

// A lane's two rows.
struct LaneRows {
  QueryHead at[2];
};

// The keys that all of the queries `first` to `last` see. May be reversed.
__device__ __forceinline__ attention::KeyRange CommonKeys(const Attention::Args& args,
                                                          const attention::Sequence& sequence,
                                                          int first, int last) {
  return {args.VisibleKeys(sequence, last).begin, args.VisibleKeys(sequence, first).end};
}

// Sets to -inf the scores outside each query's window. `common` spares most blocks the work.
template <int kCount>
__device__ __forceinline__ void HideInvisible(float (&scores)[kCount], const Attention::Args& args,
                                              const attention::Sequence& sequence, LaneRows rows,
                                              int first_key, attention::KeyRange common) {
  const auto visible = [&](int row) { return args.VisibleKeys(sequence, rows.at[row].query); };
  const int lane_key = first_key + LaneColumn();
  if (first_key + 2 * kCount > common.end) {
    const int end[2] = {visible(0).end - lane_key, visible(1).end - lane_key};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (ColumnOf(i) >= end[RowOf(i)]) scores[i] = -INFINITY;
    }
  }
  if (first_key < common.begin) {
    const int begin[2] = {visible(0).begin - lane_key, visible(1).begin - lane_key};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (ColumnOf(i) < begin[RowOf(i)]) scores[i] = -INFINITY;
    }
  }
}

// A positive factor on the scores, folded into the exponential.
struct Temperature {
  // A row keeps its reference score until another passes it by this power of two, which spares
  // most blocks the search for a maximum and the rescaling of the output.
  static constexpr float kSlackLog2 = 3.0F;

  INFINI_OPS_HOST_DEVICE static bool CanBe(float scale) { return scale > 1e-20F && scale < 1e20F; }

  INFINI_OPS_HOST_DEVICE static Temperature Of(float scale) {
    return {scale * kLog2E, kSlackLog2 / (scale * kLog2E)};
  }

  float to_log2;
  float slack;
};

class RunningSoftmax {
 public:
  // Goes before `Weigh`. If true, `Rescale` must precede the weights' product with the values.
  template <int kCount>
  __device__ __forceinline__ bool Prepare(float (&scores)[kCount], Temperature temperature) {
    const bool moved = __any_sync(kAllLanes, ReachesLimit(scores));
    if (moved) MoveReference(scores, temperature);
    return moved;
  }

  // Turns scores into weights. Summing them anywhere but between the exponentials costs 5-10%.
  template <int kCount>
  __device__ __forceinline__ void Weigh(float (&scores)[kCount], Temperature temperature) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = FastExp2(fmaf(scores[i], temperature.to_log2, offset_[RowOf(i)]));
      sum_[RowOf(i)] += scores[i];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void Rescale(float (&output)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] *= correction_[RowOf(i)];
  }

  // A row's state over its four lanes, in natural units. The whole warp calls.
  __device__ __forceinline__ SoftmaxState State(int row, Temperature temperature) const {
    const float pair = sum_[row] + __shfl_xor_sync(kAllLanes, sum_[row], 1);
    return {reference_[row] * (temperature.to_log2 * kLn2),
            pair + __shfl_xor_sync(kAllLanes, pair, 2)};
  }

 private:
  // Past this, rounding `offset_` would show in the weights.
  static constexpr float kMaxOffset = 1024.0F;
  static constexpr int kAlwaysReached = INT_MIN;

  // Against a positive limit floats compare as integers, which have a three-way maximum.
  template <int kCount>
  __device__ __forceinline__ bool ReachesLimit(const float (&scores)[kCount]) const {
    int top[2] = {INT_MIN, INT_MIN};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      top[RowOf(i)] =
          __vimax3_s32(top[RowOf(i)], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    return top[0] >= limit_bits_[0] || top[1] >= limit_bits_[1];
  }

  // Leaves alone a row within its slack, so that no row's result depends on another's.
  template <int kCount>
  __device__ __forceinline__ void MoveReference(float (&scores)[kCount], Temperature temperature) {
    float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount; ++i) top[RowOf(i)] = fmaxf(top[RowOf(i)], scores[i]);
    float subtrahend[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      top[row] = fmaxf(top[row], __shfl_xor_sync(kAllLanes, top[row], 1));
      top[row] = fmaxf(top[row], __shfl_xor_sync(kAllLanes, top[row], 2));
      correction_[row] = 1;
      if (top[row] > reference_[row] + temperature.slack) {
        correction_[row] = FastExp2((reference_[row] - top[row]) * temperature.to_log2);
        reference_[row] = top[row];
      }
      sum_[row] *= correction_[row];
      const float offset = -reference_[row] * temperature.to_log2;
      const float limit = reference_[row] + temperature.slack;
      const bool folds = fabsf(offset) <= kMaxOffset;
      offset_[row] = folds ? offset : 0;
      subtrahend[row] = folds || reference_[row] == -INFINITY ? 0 : reference_[row];
      limit_bits_[row] = folds && limit > 0 ? __float_as_int(limit) : kAlwaysReached;
    }
    if (__any_sync(kAllLanes, subtrahend[0] != 0 || subtrahend[1] != 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= subtrahend[RowOf(i)];
    }
  }

  float reference_[2] = {-INFINITY, -INFINITY};  // The score whose weight is 1.
  float sum_[2] = {};                            // Of this lane's weights.
  float offset_[2] = {};
  float correction_[2] = {};
  int limit_bits_[2] = {kAlwaysReached, kAlwaysReached};
};

// Rounds the weights of 16 keys into the left operand of their product with the values.
template <typename T>
__device__ __forceinline__ void PackWeights(uint32_t (&fragment)[4], const float* weights) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment[i] = PackPair<T>(weights[2 * i], weights[2 * i + 1]);
}

}  // namespace infini::ops::gpu::prefill
