#pragma once

// The shared score and finish, in the CPU's arithmetic.

#include <cmath>

#include "cpu/base/simd.h"
#include "primitives/attention/finish.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

struct AttentionMath {
  static float Exp(float x) { return INFINI_OPS_CPU_LEVEL::Exp(Broadcast(x))[0]; }
  static float Log(float x) { return std::log(x); }
  static float Divide(float a, float b) { return a / b; }
  INFINI_OPS_SIMD_INLINE static Vector Tanh(Vector x) { return INFINI_OPS_CPU_LEVEL::Tanh(x); }
  INFINI_OPS_SIMD_INLINE static Vector Abs(Vector x) { return INFINI_OPS_CPU_LEVEL::Abs(x); }
};

using SoftmaxState = attention::SoftmaxState<AttentionMath>;

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
