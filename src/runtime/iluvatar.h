#pragma once

// Iluvatar's CoreX, which has CUDA's names.

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include "runtime/cuda_like.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kIluvatar> : CudaLikeRuntime {};

namespace gpu {

inline constexpr Device::Type kPlatform = Device::Type::kIluvatar;
inline constexpr int kWarpSize = INFINI_OPS_WARP_SIZE;
inline constexpr unsigned long long kAllLanes = ~0ULL;

struct Blas {
  using Handle = cublasHandle_t;

  static constexpr auto kCreate = cublasCreate;
  static constexpr auto kSetStream = cublasSetStream;
  static constexpr auto kSuccess = CUBLAS_STATUS_SUCCESS;
  static constexpr auto kAsStored = CUBLAS_OP_N;
  static constexpr auto kTransposed = CUBLAS_OP_T;
  static constexpr auto kFloat16 = CUDA_R_16F;
  static constexpr auto kBFloat16 = CUDA_R_16BF;
  static constexpr auto kFloat32 = CUDA_R_32F;
  static constexpr bool kSumsFloat16InFloat32 = true;

  template <typename... Arguments>
  static auto GemmStridedBatched(Arguments... arguments) {
    return cublasGemmStridedBatchedEx(arguments..., CUDA_R_32F, CUBLAS_GEMM_DEFAULT_TENSOR_OP);
  }
};

}  // namespace gpu
}  // namespace infini::ops
