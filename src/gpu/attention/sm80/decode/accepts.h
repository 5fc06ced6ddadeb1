#pragma once

#include "primitives/attention/attention.h"

namespace infini::ops::gpu {

// Whether the call has few enough queries, and the layout, for the decode kernel. The Hopper
// kernels ask too, since their level puts them before it.
bool DecodeAccepts(const Attention::Args& args);

}  // namespace infini::ops::gpu
