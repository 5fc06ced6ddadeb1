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

}  // namespace infini::ops::gpu
