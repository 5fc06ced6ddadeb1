#pragma once

// The rules on tensors that follow from a schema alone, and so hold for every operator and slot.

#include "core/arguments.h"
#include "core/schema.h"

namespace infini::ops {

// Whether `visit(parameter, tensor)` holds for every tensor argument.
template <typename Visit>
bool AllTensors(const Arguments& arguments, const Visit& visit) {
  const Parameter* const parameters = arguments.schema().parameters.data();
  for (std::size_t i = 0, size = arguments.size(); i < size; ++i) {
    const Parameter& parameter = parameters[i];
    const Value& value = arguments.at(i);
    if (value.kind() == Value::Kind::kTensor && !visit(parameter, value.tensor())) return false;
    for (const Value& element : value.tensors()) {
      if (!element.is_none() && !visit(parameter, element.tensor())) return false;
    }
  }
  return true;
}

// Where the call runs: on the first tensor's device, passing over those that may be on the host.
Device DeviceOf(const Arguments& arguments);

// Refuses tensors on other devices, impossible addresses, and outputs that are read-only or
// overlap anything. Gives whether there is any element to write.
bool CheckOperands(const Arguments& arguments, Device device);

// The same rules for scratch memory that comes as a tensor, which must also be contiguous.
void CheckWorkspace(const Tensor& workspace, const Arguments& arguments, Device device);

}  // namespace infini::ops
