#pragma once

#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

// Whether the call has few enough queries, and the dtypes and layout, for the decode kernel.
bool DecodeAccepts(const Attention::Args& args);

}  // namespace infini::ops::gpu
