#pragma once

// The emulator as a vendor: its runtime header. Device memory is host memory, and every call has
// finished when it returns.

#include <cstddef>
#include <utility>

#include "emulator/blas.h"
#include "emulator/device_code.h"

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorNotReady };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum { cudaStreamNonBlocking, cudaEventDisableTiming };
using cudaStream_t = void*;
using cudaEvent_t = void*;

struct cudaDeviceProp {
  const char* name = "SIMT emulator";
  std::size_t totalGlobalMem = 0;
  std::size_t sharedMemPerBlock = infini::emulator::kMaxDynamicSharedBytes;
  int warpSize = infini::emulator::kWarpSize;
  // Few, so that small cases reach a kernel's paths for more work than the device holds.
  int multiProcessorCount = 4;
  int maxThreadsPerMultiProcessor = 2048;
};

cudaError_t cudaMalloc(void** data, std::size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                            cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream);
cudaError_t cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream);

inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "out of memory"; }

inline cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

// The rest have nothing to do. Their callers zero the results, which here is the right answer.
inline constexpr auto kDoNothing = [](auto... /*arguments*/) { return cudaSuccess; };
inline constexpr auto cudaEventCreateWithFlags = kDoNothing, cudaEventDestroy = kDoNothing,
                      cudaEventQuery = kDoNothing, cudaEventRecord = kDoNothing,
                      cudaGetDevice = kDoNothing, cudaGetDeviceProperties = kDoNothing,
                      cudaGetLastError = kDoNothing, cudaSetDevice = kDoNothing,
                      cudaStreamCreateWithFlags = kDoNothing, cudaStreamDestroy = kDoNothing,
                      cudaStreamGetCaptureInfo = kDoNothing, cudaStreamIsCapturing = kDoNothing,
                      cudaStreamQuery = kDoNothing, cudaStreamSynchronize = kDoNothing,
                      cudaStreamWaitEvent = kDoNothing,
                      cudaThreadExchangeStreamCaptureMode = kDoNothing;

// NOLINTEND(readability-identifier-naming)

#include "runtime/cuda_like.h"

namespace infini::emulator {

// A kernel, and the function that knows its parameters' types.
struct KernelHandle {
  void (*kernel)();
  void (*call)(void (*kernel)(), void** arguments);
};

template <typename... Parameters, std::size_t... kIndices>
void CallKernel(void (*kernel)(Parameters...), void** arguments,
                std::index_sequence<kIndices...> /*indices*/) {
  kernel(*static_cast<const Parameters*>(arguments[kIndices])...);
}

}  // namespace infini::emulator

namespace infini::ops {
namespace gpu {

inline constexpr Device::Type kPlatform = Device::Type::INFINI_OPS_EMULATED_PLATFORM;
inline constexpr int kWarpSize = emulator::kWarpSize;
inline constexpr emulator::AllLanes kAllLanes;

using Blas = emulator::Blas;

}  // namespace gpu

template <>
struct Runtime<gpu::kPlatform> : CudaLikeRuntime {
  // Valid until this thread asks for the next.
  template <typename... Parameters>
  static const void* HandleOf(void (*kernel)(Parameters...)) {
    static thread_local emulator::KernelHandle handle;
    handle = {reinterpret_cast<void (*)()>(kernel), [](void (*erased)(), void** arguments) {
                emulator::CallKernel(reinterpret_cast<void (*)(Parameters...)>(erased), arguments,
                                     std::index_sequence_for<Parameters...>());
              }};
    return &handle;
  }
};

}  // namespace infini::ops
