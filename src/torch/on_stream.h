#pragma once

#include <c10/core/DeviceGuard.h>

#include <optional>

#include "runtime/runtime.h"
#include "torch/c10.h"

namespace infini::ops::torch_backend {

// Runs `body` with device `index` current in PyTorch, and `stream` too unless it is null.
template <Device::Type kDev, typename Body>
void OnStream(int index, void* stream, const Body& body) {
  const auto device_index = static_cast<c10::DeviceIndex>(index);
  const c10::Device device(C10<kDev>::kDeviceType, device_index);
  // Nearly always it is current already, and restoring a device costs calls into the driver.
  c10::OptionalDeviceGuard device_guard;
  if (!device.is_cpu() && c10::impl::getDeviceGuardImpl(device.type())->getDevice() != device) {
    device_guard.reset_device(device);
  }
  std::optional<typename C10<kDev>::StreamGuard> stream_guard;
  if (stream != nullptr) {
    stream_guard.emplace(C10<kDev>::GetStreamFromExternal(
        static_cast<typename Runtime<kDev>::Stream>(stream), device_index));
  }
  body();
}

}  // namespace infini::ops::torch_backend
