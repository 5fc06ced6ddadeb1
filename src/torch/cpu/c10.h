#pragma once

#include <c10/core/StreamGuard.h>

#include "runtime/cpu.h"
#include "torch/c10.h"

namespace infini::ops {

template <>
struct C10<Device::Type::kCpu> {
  static constexpr c10::DeviceType kDeviceType = c10::DeviceType::CPU;

  using StreamGuard = c10::StreamGuard;

  // CPU work is done when a call returns, so it is ordered whatever the stream.
  static c10::Stream GetStreamFromExternal(Runtime<Device::Type::kCpu>::Stream /*stream*/,
                                           c10::DeviceIndex /*index*/) {
    return c10::Stream(c10::Stream::DEFAULT, c10::Device(kDeviceType));
  }
};

}  // namespace infini::ops
