#pragma once

// Scratch memory in stream order from plain allocations and events, where the runtime or the device
// has no memory pools.

#include <cstddef>

#include "gpu/base/device.h"

namespace infini::ops::gpu {

void* TakeFromEventPool(const Context& context, std::size_t bytes);

// False if `data` is not the pool's.
bool ReturnToEventPool(void* data, cudaStream_t stream) noexcept;

}  // namespace infini::ops::gpu
