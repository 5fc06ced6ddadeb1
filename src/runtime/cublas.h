#pragma once

// The BLAS of a platform whose toolkit has cuBLAS's names. They differ in how they say "sum in
// fp32".

#include <cublas_v2.h>

namespace infini::ops::gpu {

template <auto kComputeType>
struct Cublas {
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
    return cublasGemmStridedBatchedEx(arguments..., kComputeType, CUBLAS_GEMM_DEFAULT_TENSOR_OP);
  }
};

}  // namespace infini::ops::gpu
