#pragma once

#include <c10/core/StreamGuard.h>
#include <framework/core/MLUStream.h>

#include "runtime/cambricon.h"
#include "torch/c10.h"

namespace infini::ops {

template <>
struct C10<Device::Type::kCambricon> {
  static constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

  using StreamGuard = c10::StreamGuard;

  static c10::Stream GetStreamFromExternal(Runtime<Device::Type::kCambricon>::Stream stream,
                                           c10::DeviceIndex index) {
    return torch_mlu::getStreamFromExternal(stream, index);
  }
};

}  // namespace infini::ops
