#pragma once

// The primitive behind every convolution.

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/features.h"
#include "core/views.h"

namespace infini::ops {

// `convolution`, on checked tensors that have a batch dimension and are not empty.
struct Convolve {
  static constexpr std::string_view kName = "convolve";
  static constexpr int kMaxAxes = 3;  // Spatial dimensions.

  struct Args {
    Tensor input;
    Tensor weight;
    std::optional<Tensor> bias;
    Tensor out;
    // One for each spatial dimension.
    Dimensions<int64_t> stride{};
    Dimensions<int64_t> padding{};
    Dimensions<int64_t> dilation{};
    Dimensions<int64_t> output_padding{};
    int64_t groups = 1;
    bool is_transposed = false;
    // `padding` is then what precedes the input, and one more zero may follow it.
    bool pads_to_same = false;

    // The output channels of one group.
    int64_t Filters() const { return Dim(out, 1) / groups; }
  };
};

inline Features FeaturesOf(const Convolve::Args& args) { return Features(args.input.dtype()); }

}  // namespace infini::ops
