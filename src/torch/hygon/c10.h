#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/hygon.h"
#include "torch/c10.h"
#include "torch/external_streams.h"

namespace infini::ops {

// The current stream stays. HIP builds of torch can adopt a stream, but nobody has shown that a
// handle from the DTK's CUDA toolkit survives that on a DCU.
template <>
struct C10<Device::Type::kHygon> {
  static constexpr c10::DeviceType kDeviceType = c10::DeviceType::CUDA;

  using StreamGuard = c10::StreamGuard;

  static c10::Stream GetStreamFromExternal(Runtime<Device::Type::kHygon>::Stream stream,
                                           c10::DeviceIndex index) {
    const c10::Stream current =
        c10::impl::VirtualGuardImpl(kDeviceType).getStream({kDeviceType, index});
    return KeepCurrentStream(current, IsLegacyDefaultStream(stream) && current.id() == 0);
  }
};

}  // namespace infini::ops
