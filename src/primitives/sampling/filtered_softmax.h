#pragma once

// The primitive behind `sampling_probs`: the mass of each token that the filters of `sampling.h`
// keep, over that of them all.

#include <string_view>

#include "primitives/sampling/sampling.h"

namespace infini::ops {

struct FilteredSoftmax {
  static constexpr std::string_view kName = "filtered_softmax";

  struct Args {
    sampling::Logits logits;    // Not empty.
    sampling::Filters filters;  // No column is on the host, unless the logits are.
    RankedView<float, 2> out;
  };
};

inline Features FeaturesOf(const FilteredSoftmax::Args& args) {
  return Features(args.logits.dtype, FeaturesOf(args.filters));
}

}  // namespace infini::ops
