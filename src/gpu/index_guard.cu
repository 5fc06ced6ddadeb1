#include "gpu/index_guard.h"

#include "gpu/per_device.h"

namespace infini::ops::gpu {
namespace {

BadIndex* RecordOf(int device_index) {
  static PerDevice<BadIndex*> records;
  return records.Get(device_index,
                     [] { return static_cast<BadIndex*>(AllocateZeroed(sizeof(BadIndex))); });
}

}  // namespace

IndexGuard::IndexGuard(const Context& context, const char* argument)
    : record_(RecordOf(context.device.index())), op_(context.op), argument_(argument) {}

void RaiseBadIndex(int device_index, cudaStream_t stream) {
  BadIndex* const record = RecordOf(device_index);
  BadIndex bad{};
  CheckCuda(cudaMemcpyAsync(&bad, record, sizeof(bad), cudaMemcpyDeviceToHost, stream),
            "reading the device's status");
  GpuRuntime::Synchronize(stream);
  // A kernel on another stream may be halfway through the record; a later check reports it.
  if (bad.is_set == 0 || bad.op == nullptr || bad.argument == nullptr) return;
  CheckCuda(cudaMemsetAsync(record, 0, sizeof(bad), stream), "clearing the device's status");
  GpuRuntime::Synchronize(stream);
  Fail(Error::Kind::kBadIndex, bad.op, ": ", bad.argument, " holds ", bad.index,
       ", which is out of range [0, ", bad.limit, ")");
}

}  // namespace infini::ops::gpu
