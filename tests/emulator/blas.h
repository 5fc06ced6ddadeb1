#pragma once

#include "infini/ops/data_type.h"

namespace infini::emulator {

// A BLAS in plain loops, with cuBLAS's arguments and its rules for them.
struct Blas {
  using Handle = void*;
  using Type = ops::DataType;

  static constexpr int kSuccess = 0;
  static constexpr auto kCreate = [](Handle* /*handle*/) { return 0; };
  static constexpr auto kSetStream = [](Handle /*handle*/, void* /*stream*/) { return 0; };
  static constexpr bool kAsStored = false;
  static constexpr bool kTransposed = true;
  static constexpr Type kFloat16 = Type::kFloat16;
  static constexpr Type kBFloat16 = Type::kBFloat16;
  static constexpr Type kFloat32 = Type::kFloat32;
  // As on Moore Threads. It also leaves large products for the portable kernel.
  static constexpr bool kSumsFloat16InFloat32 = false;

  static int GemmStridedBatched(Handle handle, bool transposes_a, bool transposes_b, int m, int n,
                                int k, const float* alpha, const void* a, Type a_type, int lda,
                                long long a_stride, const void* b, Type b_type, int ldb,
                                long long b_stride, const float* beta, void* c, Type c_type,
                                int ldc, long long c_stride, int batch);
};

}  // namespace infini::emulator
