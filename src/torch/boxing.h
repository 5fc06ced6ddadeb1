#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>

#include "core/arguments.h"

namespace infini::ops::torch_backend {

using TensorMaker = c10::function_ref<at::Tensor(const Tensor&)>;

// Argument `i` as the dispatcher takes it, each tensor in it made by `make`.
c10::IValue ToIValue(const Arguments& arguments, std::size_t i, TensorMaker make);

}  // namespace infini::ops::torch_backend
