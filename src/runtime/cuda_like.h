#pragma once

// What the CUDA-like platforms share. A vendor's header includes this after it has given its
// runtime CUDA's names.

#include <cstddef>

#include "core/check.h"
#include "runtime/runtime.h"

namespace infini::ops {

inline void CheckCuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the next call would report it again.
  Fail(status == cudaErrorMemoryAllocation ? Error::Kind::kOutOfMemory : Error::Kind::kBackend,
       action, " failed: ", cudaGetErrorString(status));
}

struct CudaLikeRuntime {
  using Stream = cudaStream_t;

  static int DeviceCount() {
    static const int kCount = [] {
      int count = 0;
      return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
    }();
    return kCount;
  }

  static int ExchangeDevice(int index) {
    int previous = 0;
    CheckCuda(cudaGetDevice(&previous), "reading the current device");
    if (previous != index) CheckCuda(cudaSetDevice(index), "selecting the device");
    return previous;
  }

  static void* Allocate(std::size_t bytes) {
    void* data = nullptr;
    CheckCuda(cudaMalloc(&data, bytes), "allocating device memory");
    return data;
  }

  static void Free(void* data) { CheckCuda(cudaFree(data), "freeing device memory"); }

  // How `cudaLaunchKernel` names a kernel.
  template <typename... Parameters>
  static const void* HandleOf(void (*kernel)(Parameters...)) {
    return reinterpret_cast<const void*>(kernel);
  }

  static void Synchronize(Stream stream) {
    CheckCuda(cudaStreamSynchronize(stream), "waiting for the stream");
  }
};

}  // namespace infini::ops
