#include "emulator/runtime.h"

#include <cstdlib>
#include <cstring>

#include "core/strided.h"

namespace infini::ops::gpu {

// What `DynamicSharedMemory` declares.
__shared__ uint4 dynamic_shared_memory[emulator::kMaxDynamicSharedBytes / sizeof(uint4)];

}  // namespace infini::ops::gpu

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  constexpr std::size_t kAlignment = 256;
  *data = std::aligned_alloc(kAlignment, infini::ops::RoundUp(bytes, kAlignment));
  if (*data == nullptr) return cudaErrorMemoryAllocation;
  std::memset(*data, 0xff, bytes);  // NaN, for a kernel that reads what nothing wrote.
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                            cudaMemcpyKind /*kind*/, cudaStream_t /*stream*/) {
  std::memcpy(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t /*stream*/) {
  std::memset(data, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t /*stream*/) {
  const auto& kernel = *static_cast<const infini::emulator::KernelHandle*>(handle);
  infini::emulator::RunGrid(grid, block, infini::ops::gpu::dynamic_shared_memory, shared_bytes,
                            [&] { kernel.call(kernel.kernel, arguments); });
  return cudaSuccess;
}
