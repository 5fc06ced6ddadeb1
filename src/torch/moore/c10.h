#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/musa/MUSAStream.h>

#include "runtime/moore.h"
#include "torch/c10.h"
#include "torch/external_streams.h"

namespace infini::ops {

template <>
struct C10<Device::Type::kMoore> {
  static constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

  using StreamGuard = c10::StreamGuard;

  static c10::Stream GetStreamFromExternal(Runtime<Device::Type::kMoore>::Stream stream,
                                           c10::DeviceIndex index) {
    if (IsLegacyDefaultStream(stream)) return c10::musa::getDefaultMUSAStream(index);
    return c10::musa::getStreamFromExternal(stream, index);
  }
};

}  // namespace infini::ops
