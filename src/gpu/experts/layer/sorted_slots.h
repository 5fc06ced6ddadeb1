#pragma once

#include <cstddef>

#include "gpu/base/scratch.h"
#include "primitives/experts/expert_layer.h"

namespace infini::ops::gpu {

// Where the sort copies each row's token, if anywhere. The input must then have whole vectors. With
// `scales` they become fp8 on the way, and must be whole groups of a 16-bit float.
struct TokenCopies {
  void* rows = nullptr;
  float* scales = nullptr;
};

// The slots of an expert layer in the order of their experts, in scratch memory. Each slot is a row
// of the two products. Those without an expert come last, as the padding.
class SortedSlots {
 public:
  // The most scratch memory that it takes.
  static std::size_t BytesFor(const Context& context, const ExpertLayer::Args& args);

  // Launches the sort, which checks the ids and the chosen experts' tags.
  SortedSlots(const Context& context, const ExpertLayer::Args& args, const TokenCopies& copies);

  int* rows() const { return scratch_.data<int>(); }  // Of each slot, or -1 without an expert.
  int* tokens() const { return rows() + size_; }      // Of each row.
  int* ends() const { return tokens() + size_; }      // Of each expert's rows.

 private:
  int size_;
  Scratch scratch_;
};

}  // namespace infini::ops::gpu
