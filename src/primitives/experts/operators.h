#pragma once

// The expert operators have the features of the primitive that they lower to.

#include "infini/ops/grouped_topk.h"
#include "infini/ops/moe_align_block_size.h"
#include "infini/ops/moe_sum.h"
#include "infini/ops/topk_sigmoid.h"
#include "infini/ops/topk_softmax.h"
#include "primitives/experts/experts.h"

namespace infini::ops {

Features FeaturesOf(const TopkSoftmax::Args& args);
Features FeaturesOf(const TopkSigmoid::Args& args);
Features FeaturesOf(const GroupedTopk::Args& args);
Features FeaturesOf(const MoeSum::Args& args);
Features FeaturesOf(const MoeAlignBlockSize::Args& args);

}  // namespace infini::ops
