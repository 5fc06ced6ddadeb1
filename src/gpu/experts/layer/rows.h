#pragma once

// The rows that an expert layer's products read and write, however it finds their groups.

#include <cstdint>

#include "gpu/base/scratch.h"
#include "primitives/experts/expert_layer.h"

namespace infini::ops::gpu {

// Dense rows of the layer's dtype, in scratch memory.
class SlotRows {
 public:
  SlotRows(const Context& context, const ExpertLayer::Args& args, std::int64_t width)
      : width_(width),
        scratch_(context,
                 args.num_tokens * args.choices.top_k * width * kDataTypeToSize.at(args.dtype())) {}

  MatrixView view() const { return {scratch_.data(), 0, width_, 1}; }

 private:
  std::int64_t width_;
  Scratch scratch_;
};

// Gives a product the `rows` of `input` as its `a`. For fp8 it launches their quantization, and
// holds the result.
class ProductInput {
 public:
  ProductInput(const Context& context, experts::Projection& product, const MatrixView& input,
               std::int64_t rows);

 private:
  Scratch bytes_;
  Scratch scales_;
};

}  // namespace infini::ops::gpu
