#pragma once

#include <cmath>

#include "core/float_formats.h"
#include "gpu/device.h"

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

}  // namespace infini::ops::gpu
