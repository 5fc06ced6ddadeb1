// The GPU as the dispatcher and the kernels see it.

#include "gpu/base/device.h"

#include <memory>
#include <string>

#include "core/platform.h"
#include "gpu/base/index_guard.h"
#include "gpu/base/per_device.h"

namespace infini::ops::gpu {
namespace {

cudaDeviceProp PropertiesOf(int index) {
  cudaDeviceProp properties{};
  CheckCuda(cudaGetDeviceProperties(&properties, index), "reading the device's properties");
  return properties;
}

#ifdef INFINI_OPS_NVIDIA

__global__ void Probe() {}

// Code built for an older architecture lacks the newer instructions, whatever the device has.
int CompiledArchitecture() {
  cudaFuncAttributes attributes{};
  CheckCuda(cudaFuncGetAttributes(&attributes, Probe),
            "loading the kernels (does INFINI_OPS_CUDA_ARCHITECTURES name this GPU?)");
  return attributes.ptxVersion;
}

// A partition of a GPU may have too few multiprocessors side by side for a cluster of 8.
int LargestCluster(std::size_t shared_bytes) {
  CheckCuda(cudaFuncSetAttribute(Probe, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(shared_bytes)),
            "raising a kernel's shared memory");
  for (unsigned size = 8; size > 1; size /= 2) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{dim3(size), dim3(kWarpSize), shared_bytes,
                                    nullptr,    &cluster,        1};
    int clusters = 0;
    if (cudaOccupancyMaxActiveClusters(&clusters, Probe, &config) != cudaSuccess) {
      static_cast<void>(cudaGetLastError());
    }
    if (clusters > 0) return static_cast<int>(size);
  }
  return 1;
}

#endif

DeviceFacts ReadFacts(int index) {
  const cudaDeviceProp properties = PropertiesOf(index);
  if (properties.warpSize != kWarpSize) {
    Fail(Error::Kind::kUnsupported, "the kernels were compiled for warps of ", kWarpSize,
         " lanes, but ", static_cast<const char*>(properties.name), " has ", properties.warpSize,
         "; rebuild with -DINFINI_OPS_WARP_SIZE=", properties.warpSize);
  }
  DeviceFacts facts{};
  facts.multiprocessors = properties.multiProcessorCount;
  facts.threads_per_multiprocessor = properties.maxThreadsPerMultiProcessor;
  facts.shared_bytes_per_block = properties.sharedMemPerBlock;
  facts.level = Level::kPortable;
#ifdef INFINI_OPS_NVIDIA
  const RelaxedCapture relaxed;
  const DeviceGuard guard(Device(kPlatform, index));
  const int architecture = CompiledArchitecture();
  facts.shared_bytes_per_block = properties.sharedMemPerBlockOptin;
  facts.overlaps_launches = architecture >= 90;
  facts.has_memory_pools = properties.memoryPoolsSupported != 0;
  if (architecture >= 80) facts.level = Level::kSm80;
  // Code for sm_90a runs on Hopper alone, not on later GPUs.
  if (architecture == 90 && properties.major == 9) {
    facts.largest_cluster = LargestCluster(facts.shared_bytes_per_block);
    if (facts.largest_cluster >= 4) facts.level = Level::kSm90;
  }
#endif
  return facts;
}

// An error ends a stream's work too, and the next launch reports it.
bool HasEnded(cudaError_t query) {
  if (query != cudaSuccess) static_cast<void>(cudaGetLastError());
  return query != cudaErrorNotReady;
}

class EventMark final : public StreamMark {
 public:
  EventMark() {
    CheckCuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "creating an event");
  }
  ~EventMark() override { static_cast<void>(cudaEventDestroy(event_)); }
  EventMark(const EventMark&) = delete;
  EventMark& operator=(const EventMark&) = delete;

  void Record(cudaStream_t stream) {
    CheckCuda(cudaEventRecord(event_, stream), "recording an event");
  }

  bool IsReached() const override {
    const RelaxedCapture relaxed;  // Or the query would invalidate a capture of another stream.
    return HasEnded(cudaEventQuery(event_));
  }

 private:
  cudaEvent_t event_ = nullptr;
};

class GpuPlatform : public Platform {
 public:
  int DeviceCount() const override { return GpuRuntime::DeviceCount(); }

  std::string Describe(int index) const override {
    const cudaDeviceProp properties = PropertiesOf(index);
    return Join(
        {static_cast<const char*>(properties.name), ", ", properties.totalGlobalMem >> 20, " MiB"});
  }

  Span<Level> Levels(int index) const override {
    static constexpr Level kLevels[] = {Level::kPortable, Level::kSm80, Level::kSm90};
    std::size_t count = 1;
    while (kLevels[count - 1] != FactsOf(index).level) ++count;
    return {kLevels, count};
  }

  int ExchangeDevice(int index) const override { return GpuRuntime::ExchangeDevice(index); }

  void CheckErrors(int index, void* stream) const override {
    RaiseBadIndex(index, AsStream(stream));
  }

  void* BadIndexRecordOf(int index) const override { return RecordOf(index); }

  std::unique_ptr<StreamMark> Mark(void* handle) const override {
    const cudaStream_t stream = AsStream(handle);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    CheckCuda(cudaStreamIsCapturing(stream, &capture), "reading the stream's state");
    if (capture != cudaStreamCaptureStatusNone) return nullptr;
    const RelaxedCapture relaxed;
    if (HasEnded(cudaStreamQuery(stream))) return nullptr;
    auto mark = std::make_unique<EventMark>();
    mark->Record(stream);
    return mark;
  }
};

[[maybe_unused]] const bool kRegistered = RegisterPlatform(kPlatform, new GpuPlatform);

}  // namespace

const DeviceFacts& FactsOf(int device_index) {
  static PerDevice<DeviceFacts> facts;
  return facts.Get(device_index, [&] { return ReadFacts(device_index); });
}

void* AllocateZeroed(std::size_t bytes) {
  const RelaxedCapture relaxed;
  void* data = GpuRuntime::Allocate(bytes);
  // On a stream of its own, which neither joins a capture nor waits for the caller's work.
  cudaStream_t stream = nullptr;
  cudaError_t status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (status == cudaSuccess) {
    status = cudaMemsetAsync(data, 0, bytes, stream);
    if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
    static_cast<void>(cudaStreamDestroy(stream));
  }
  if (status != cudaSuccess) static_cast<void>(cudaFree(data));
  CheckCuda(status, "clearing device memory");
  return data;
}

}  // namespace infini::ops::gpu
