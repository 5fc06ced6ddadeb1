#pragma once

#include "primitives/attention/attention.h"

namespace infini::ops::attention {

// Throws on the first index that is out of range. The indices must be in host memory.
void RequireValidIndices(const Attention::Args& args);

}  // namespace infini::ops::attention
