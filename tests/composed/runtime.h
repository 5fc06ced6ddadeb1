#pragma once

// A device whose memory is the host's. It checks `src/composed/`, and proves nothing about a
// vendor.

#include <cstring>

#include "runtime/cpu.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kCambricon> : Runtime<Device::Type::kCpu> {
  // Not zero, which would hide a read of scratch that nothing has written.
  static void* Allocate(std::size_t bytes) {
    return std::memset(Runtime<Device::Type::kCpu>::Allocate(bytes), 0xff, bytes);
  }
  static void SynchronizeDevice() {}
  static void Upload(void* device, const void* host, std::size_t bytes) {
    std::memcpy(device, host, bytes);
  }
  static void Download(void* host, const void* device, std::size_t bytes) {
    std::memcpy(host, device, bytes);
  }
};

}  // namespace infini::ops
