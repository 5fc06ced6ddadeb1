#pragma once

#include <cmath>

#include "core/float_formats.h"
#include "gpu/base/device.h"

namespace infini::ops::gpu {

// `exp2f`, except that a denormal result may be 0, which saves three instructions.
__device__ __forceinline__ float FastExp2(float x) {
#ifdef INFINI_OPS_PTX
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

// Its error stays far below a 16-bit float's last place, and at that width the exact form would be
// slower than the memory.
__device__ __forceinline__ float FastSigmoid(float x) {
  return __fdividef(1.0F, 1.0F + __expf(-x));
}

// The same for the normal distribution function. The polynomial is a minimax fit to log2 of its
// tail, whose relative error stays below 1e-5 up to 6. From there it falls on, so the tail reaches
// 0.
__device__ __forceinline__ float FastNormalCdf(float x) {
  constexpr float kCoefficients[] = {6.07302063e-5F,
                                     -9.23212385e-4F,
                                     8.4769316e-3F,
                                     -0.0538910702F,
                                     -0.458541483F,
                                     -1.15121436F,
                                     -1};
  float exponent = -1.79401627e-6F;
#pragma unroll
  for (const float coefficient : kCoefficients) exponent = fmaf(exponent, fabsf(x), coefficient);
  const float tail = FastExp2(exponent);
  return x > 0 ? 1 - tail : tail;
}

}  // namespace infini::ops::gpu
