#pragma once

#include <torch_npu/csrc/aten/common/from_blob.h>
#include <torch_npu/csrc/core/npu/NPUGuard.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

#include <cstdint>
#include <exception>

#include "runtime/ascend.h"
#include "torch/c10.h"
#include "torch/external_streams.h"

namespace infini::ops {

template <>
struct C10<Device::Type::kAscend> {
  static constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

  // torch_npu holds launches in a queue on the host. Asking for the raw stream drains it, so that
  // what the caller puts on the stream next comes after them.
  class StreamGuard {
   public:
    explicit StreamGuard(c10::Stream stream) : guard_(stream) {}
    ~StreamGuard() {
      try {
        guard_.current_stream().stream();
      } catch (const std::exception& error) {
        TORCH_WARN("infiniops: a queued launch failed: ", error.what());
      }
    }

   private:
    c10_npu::NPUStreamGuard guard_;
  };

  static c10::Stream GetStreamFromExternal(Runtime<Device::Type::kAscend>::Stream stream,
                                           c10::DeviceIndex index) {
    // An external stream refuses events and graph capture, so torch's own is better if it will do.
    const c10_npu::NPUStream current = c10_npu::getCurrentNPUStream(index);
    if (current.stream() == stream) return current;
      // That header came with the function.
#if __has_include(<torch_npu/csrc/core/npu/NPUStreamUtils.h>)
    return c10_npu::getStreamFromExternal(stream, index);
#else
    return KeepCurrentStream(current, false);
#endif
  }

  // torch_npu's kernels read a description of the layout that only its own storage has.
  static c10::Storage BorrowStorage(void* data, std::int64_t count, c10::ScalarType dtype,
                                    c10::Device device) {
    return at_npu::native::from_blob(data, {count}, device, at::TensorOptions(device).dtype(dtype))
        .storage();
  }
};

}  // namespace infini::ops
