#pragma once

// The rules on tensors that follow from a schema alone, and so hold for every operator and slot.

#include "core/arguments.h"

namespace infini::ops {

// Where the call runs: on the first tensor's device, passing over those that may be on the host.
Device DeviceOf(const Arguments& arguments);

// Refuses tensors on other devices, impossible addresses, and outputs that are read-only or
// overlap anything. Gives whether there is any element to write.
bool CheckOperands(const Arguments& arguments, Device device);

}  // namespace infini::ops
