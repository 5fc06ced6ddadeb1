#include "gpu/base/index_guard.h"

#include "gpu/base/per_device.h"

namespace infini::ops::gpu {

BadIndexRecord* RecordOf(int device_index) {
  static PerDevice<BadIndexRecord*> records;
  return records.Get(device_index, [] {
    return static_cast<BadIndexRecord*>(AllocateZeroed(sizeof(BadIndexRecord)));
  });
}

IndexGuard::IndexGuard(const Context& context, const char* argument)
    : record_(RecordOf(context.device.index())), op_(context.op), argument_(argument) {}

void RaiseBadIndex(int device_index, cudaStream_t stream) {
  BadIndexRecord* const record = RecordOf(device_index);
  BadIndexRecord bad{};
  CheckCuda(cudaMemcpyAsync(&bad, record, sizeof(bad), cudaMemcpyDeviceToHost, stream),
            "reading the device's status");
  GpuRuntime::Synchronize(stream);
  if (!bad.IsComplete()) return;
  CheckCuda(cudaMemsetAsync(record, 0, sizeof(bad), stream), "clearing the device's status");
  GpuRuntime::Synchronize(stream);
  bad.Raise();
}

}  // namespace infini::ops::gpu
