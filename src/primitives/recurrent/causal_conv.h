#pragma once

// A call of `causal_conv1d` as its kernels take it.

#include <cstdint>

#include "core/features.h"
#include "core/ranked_view.h"
#include "infini/ops/causal_conv1d.h"
#include "primitives/activation.h"
#include "primitives/recurrent/batch.h"

namespace infini::ops {
namespace recurrent {

inline constexpr int kMaxConvWidth = 8;

template <typename T>
struct CausalConv {
  explicit CausalConv(const CausalConv1d::Args& args)
      // A speculated sequence is stored behind `W - 2` older inputs.
      : batch(args, args.conv_state, Dim(args.conv_state, 2) - (Dim(args.weight, 1) - 2)),
        x(args.x),
        weight(args.weight),
        bias(args.bias ? RankedView<const T, 1>(*args.bias) : RankedView<const T, 1>()),
        state(args.conv_state),
        out(args.out),
        channels(Dim(args.x, 1)),
        width(static_cast<int>(Dim(args.weight, 1))),
        has_silu(args.activation == "silu") {}

  Batch batch;
  RankedView<const T, 2> x, weight;
  RankedView<const T, 1> bias;  // Null without one.
  RankedView<T, 3> state;
  RankedView<T, 2> out;
  int64_t channels;
  int width;
  bool has_silu;
};

}  // namespace recurrent

inline Features FeaturesOf(const CausalConv1d::Args& args) {
  return Features(args.out.dtype()).AddIf(args.activation == "silu", Activation::kSilu);
}

}  // namespace infini::ops
