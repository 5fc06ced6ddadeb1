#pragma once

// MetaX's MACA.

#include <mcblas/mcblas.h>
#include <mcr/mc_runtime.h>

#define INFINI_OPS_RUNTIME_NAME(name) mc##name
#define cudaDeviceProp mcDeviceProp_t
#include "runtime/cuda_names.h"

// After the names.
#include "runtime/cuda_like.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kMetax> : CudaLikeRuntime {};

namespace gpu {

inline constexpr Device::Type kPlatform = Device::Type::kMetax;
inline constexpr int kWarpSize = INFINI_OPS_WARP_SIZE;
inline constexpr unsigned long long kAllLanes = ~0ULL;

struct Blas {
  using Handle = mcblasHandle_t;

  static constexpr auto kCreate = mcblasCreate;
  static constexpr auto kSetStream = mcblasSetStream;
  static constexpr auto kSuccess = MCBLAS_STATUS_SUCCESS;
  static constexpr auto kAsStored = MCBLAS_OP_N;
  static constexpr auto kTransposed = MCBLAS_OP_T;
  static constexpr auto kFloat16 = MACA_R_16F;
  static constexpr auto kBFloat16 = MACA_R_16BF;
  static constexpr auto kFloat32 = MACA_R_32F;
  static constexpr bool kSumsFloat16InFloat32 = true;

  template <typename... Arguments>
  static auto GemmStridedBatched(Arguments... arguments) {
    return mcblasGemmStridedBatchedEx(arguments..., MCBLAS_COMPUTE_32F, MCBLAS_GEMM_DEFAULT);
  }
};

}  // namespace gpu
}  // namespace infini::ops
