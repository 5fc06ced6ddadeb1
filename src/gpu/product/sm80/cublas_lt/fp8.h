#pragma once

#include "core/context.h"
#include "primitives/product/product.h"

namespace infini::ops::gpu {

// An fp8 product in one kernel of cuBLASLt's, which has them from sm_89 on. False, with nothing
// written, if the library cannot apply these scales and this bias itself.
bool TryCublasLtFp8(const Context& context, const Product::Args& args);

}  // namespace infini::ops::gpu
