#pragma once

// An accelerator that exists only as PyTorch's record of its current device and streams.

#include <c10/core/StreamGuard.h>

#include "runtime/runtime.h"
#include "torch/c10.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kCambricon> {
  using Stream = c10::StreamId*;
};

template <>
struct C10<Device::Type::kCambricon> {
  static constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

  using StreamGuard = c10::StreamGuard;

  static c10::Stream GetStreamFromExternal(const c10::StreamId* stream, c10::DeviceIndex index) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kDeviceType, index), *stream);
  }
};

}  // namespace infini::ops
