#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The `convolution` of an image, or of a batch of them.
///
/// `input` is `[N, C_in, H, W]` and `weight` is `[C_out, C_in / groups, KH, KW]`.
/// `input` and `out` may both leave out the `N`. `padding` may also be `"valid"`, for none, or
/// `"same"`, which keeps the input's size and needs a `stride` of 1.
///
/// Matches `torch.nn.functional.conv2d`.
struct Conv2d : Operator<Conv2d> {
  static constexpr std::string_view kSchemas[] = {
      "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
      "int[2] dilation=1, int groups=1, Tensor(a!) out) -> ()",
      "conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, "
      "str padding='valid', int[2] dilation=1, int groups=1, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
