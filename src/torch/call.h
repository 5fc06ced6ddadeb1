#pragma once

// The one way into PyTorch, for generated, hand-written and linked implementations alike.

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "core/context.h"
#include "infini/ops/value.h"

namespace infini::ops::torch_backend {

// The CPU, and the accelerator if both this build and its torch have one.
Span<Device::Type> Platforms();

c10::Device ToAten(Device device);

// `count` elements that someone else owns.
c10::Storage BorrowStorage(void* data, std::int64_t count, c10::ScalarType dtype,
                           c10::Device device);

// Runs `body` on the call's device and stream, free of autograd and autocast. Torch's exceptions
// leave as `Error`s.
void CallTorch(const Context& context, c10::function_ref<void()> body);

}  // namespace infini::ops::torch_backend
