#pragma once

#include "infini/ops/device.h"

namespace infini::ops {

// How PyTorch names a platform's devices and streams. `<platform>/c10.h` gives it:
//
//   kDeviceType            the `c10::DeviceType` of the platform's tensors
//   StreamGuard            makes a stream and its device current, and later restores both
//   GetStreamFromExternal  takes a `Runtime<kDev>::Stream` and a device index to a c10 stream
//   BorrowStorage          only if a plain `c10::Storage` will not do
template <Device::Type kDev>
struct C10;

}  // namespace infini::ops
