#pragma once

#include <cstddef>

#include "gpu/base/device.h"

namespace infini::ops::gpu {

// Whether a profiler or a sanitizer listens.
bool HasNvtxTool();

// Tells compute-sanitizer's initcheck that these bytes get written. It cannot see the stores that
// cuBLASLt makes through a tensor map.
void MarkInitialized(const Context& context, const void* data, std::size_t bytes);

}  // namespace infini::ops::gpu
