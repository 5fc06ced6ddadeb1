#pragma once

#include <algorithm>
#include <cstdint>

#include "primitives/experts/expert_layer.h"

namespace infini::ops::gpu {

// Whether so few slots share an expert that each may read its own. With a slot for each 8 experts,
// about 6% of the slots repeat one.
inline bool HasFewSlots(const ExpertLayer::Args& args) {
  return args.num_tokens * args.choices.top_k <=
         std::max<std::int64_t>(args.choices.top_k, args.choices.num_ids / 8);
}

}  // namespace infini::ops::gpu
