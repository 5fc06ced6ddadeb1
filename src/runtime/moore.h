#pragma once

// Moore Threads' MUSA.

#include <mublas.h>
#include <musa_runtime.h>

#define INFINI_OPS_RUNTIME_NAME(name) musa##name
#define cudaDeviceProp musaDeviceProp
#include "runtime/cuda_names.h"

// After the names.
#include "runtime/cuda_like.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kMoore> : CudaLikeRuntime {};

namespace gpu {

inline constexpr Device::Type kPlatform = Device::Type::kMoore;
inline constexpr int kWarpSize = INFINI_OPS_WARP_SIZE;
inline constexpr unsigned kAllLanes = 0xffffffff;

struct Blas {
  using Handle = mublasHandle_t;

  static constexpr auto kCreate = mublasCreate;
  static constexpr auto kSetStream = mublasSetStream;
  static constexpr auto kSuccess = MUBLAS_STATUS_SUCCESS;
  static constexpr auto kAsStored = MUBLAS_OP_N;
  static constexpr auto kTransposed = MUBLAS_OP_T;
  static constexpr auto kFloat16 = MUSA_R_16F;
  static constexpr auto kBFloat16 = MUSA_R_16BF;
  static constexpr auto kFloat32 = MUSA_R_32F;
  static constexpr bool kSumsFloat16InFloat32 = false;

  template <typename... Arguments>
  static auto GemmStridedBatched(Arguments... arguments) {
    return mublasGemmStridedBatchedEx(arguments..., MUBLAS_COMPUTE_32F, MUBLAS_GEMM_DEFAULT);
  }
};

}  // namespace gpu
}  // namespace infini::ops
