#pragma once

#include <cstddef>
#include <new>

#include "runtime/runtime.h"

namespace infini::ops {

template <>
struct Runtime<Device::Type::kCpu> {
  using Stream = void*;  // Unused: a call has finished when it returns.

  static int DeviceCount() { return 1; }
  static int ExchangeDevice(int index) { return index; }
  static void* Allocate(std::size_t bytes) { return operator new(bytes, kCacheLine); }
  static void Free(void* data) { operator delete(data, kCacheLine); }
  static void Synchronize(Stream /*stream*/) {}

 private:
  static constexpr std::align_val_t kCacheLine{64};
};

}  // namespace infini::ops
