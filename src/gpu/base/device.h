#pragma once

#include <cstddef>
#include <cstdint>

#include "core/context.h"

// The build names the vendor's header, such as "runtime/nvidia.h". It gives the runtime CUDA's
// names, and defines `kPlatform`, `kWarpSize` and `kAllLanes`.
#include INFINI_OPS_GPU_RUNTIME

namespace infini::ops::gpu {

using GpuRuntime = Runtime<kPlatform>;

// 1 is CUDA's other name for the default stream, which not every vendor knows.
inline cudaStream_t AsStream(void* stream) {
  return reinterpret_cast<std::uintptr_t>(stream) == 1 ? nullptr
                                                       : static_cast<cudaStream_t>(stream);
}

inline cudaStream_t StreamOf(const Context& context) { return AsStream(context.handle.stream()); }

struct DeviceFacts {
  int multiprocessors;
  int threads_per_multiprocessor;
  std::size_t shared_bytes_per_block;  // The most that a launch may ask for.
  Level level;
  bool overlaps_launches;  // Programmatic dependent launch, in the device and in our binary.
  bool has_memory_pools;   // A fraction of a virtual GPU has none.
  int largest_cluster;     // Of blocks that each fill a multiprocessor. At `kSm90`, 4 or 8.
};

const DeviceFacts& FactsOf(int device_index);
inline const DeviceFacts& FactsOf(const Context& context) {
  return FactsOf(context.device.index());
}

// While it lives, this thread may allocate even though a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { CheckCuda(cudaThreadExchangeStreamCaptureMode(&mode_), "relaxing capture"); }
  ~RelaxedCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Device memory that is already zero on return. It may be called during a capture.
void* AllocateZeroed(std::size_t bytes);

}  // namespace infini::ops::gpu
