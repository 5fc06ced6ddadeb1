#pragma once

// Checks that ATen lacks, without which a public operator would end the process or answer wrongly.

#include <string_view>

#include "core/arguments.h"
#include "core/context.h"

namespace infini::ops::torch_backend {

using Guard = void (*)(const Context& context, const Arguments& arguments);

// Takes a name such as `aten::div_`. Null for most, which need no guard.
Guard GuardOf(std::string_view aten_name);

}  // namespace infini::ops::torch_backend
