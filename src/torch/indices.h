#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "core/context.h"

namespace infini::ops::torch_backend {

// Gives where `indices`, a non-empty int64 vector, is in `[0, limit)`. Any other value, but for -1
// if it `pads`, raises on the CPU. On an accelerator it is left for `CheckErrors`, as by a native
// kernel, with no wait on the host. `name` must be a string literal.
at::Tensor InRange(const Context& context, const char* name, const at::Tensor& indices,
                   std::int64_t limit, bool pads = false);

}  // namespace infini::ops::torch_backend
