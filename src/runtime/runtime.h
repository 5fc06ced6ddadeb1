#pragma once

#include "infini/ops/device.h"

namespace infini::ops {

// A platform's driver, behind the same static members everywhere: `Stream`, `DeviceCount`,
// `ExchangeDevice`, `Allocate`, `Free` and `Synchronize`. Each platform's header specializes it.
template <Device::Type kDev>
struct Runtime;

}  // namespace infini::ops
