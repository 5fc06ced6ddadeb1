#pragma once

#include <cstdint>

#include "core/context.h"
#include "infini/ops/gated_delta_rule.h"

namespace infini::ops::gpu {

// Runs the delta rule token by token on the sequences shorter than `length_limit`. For the whole
// batch, it reports bad indices and fills the rows of padding with zeros.
//
// It runs beside the previous kernel. So that one must write no argument of the call, and must
// allow the next only after its own wait.
void LaunchTokenSteps(const Context& context, const GatedDeltaRule::Args& args,
                      std::int64_t length_limit);

}  // namespace infini::ops::gpu
