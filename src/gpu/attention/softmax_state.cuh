#pragma once

// The shared score and finish, in a GPU's arithmetic.

#include <cmath>

#include "core/float_formats.h"
#include "gpu/base/fast_math.cuh"
#include "primitives/attention/finish.h"
#include "primitives/attention/score.h"

namespace infini::ops::gpu {

struct AttentionMath {
  // It takes a difference of scores: a score near the largest float, from a mask, would overflow
  // in units of log2.
  __device__ __forceinline__ static float Exp(float x) { return FastExp2(x * kLog2E); }
  __device__ __forceinline__ static float Log(float x) { return __logf(x); }
  __device__ __forceinline__ static float Divide(float a, float b) { return __fdividef(a, b); }
  __device__ __forceinline__ static float Tanh(float x) { return tanhf(x); }
  __device__ __forceinline__ static float Abs(float x) { return fabsf(x); }
};

using SoftmaxState = attention::SoftmaxState<AttentionMath>;
using FinishedRow = attention::FinishedRow<AttentionMath>;

}  // namespace infini::ops::gpu
