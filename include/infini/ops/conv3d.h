#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The `convolution` of a volume, or of a batch of them.
///
/// `input` is `[N, C_in, D, H, W]` and `weight` is `[C_out, C_in / groups, KD, KH, KW]`.
/// `input` and `out` may both leave out the `N`. `padding` may also be `"valid"`, for none, or
/// `"same"`, which keeps the input's size and needs a `stride` of 1.
///
/// Matches `torch.nn.functional.conv3d`.
struct Conv3d : Operator<Conv3d> {
  static constexpr std::string_view kSchemas[] = {
      "conv3d(Tensor input, Tensor weight, Tensor? bias=None, int[3] stride=1, int[3] padding=0, "
      "int[3] dilation=1, int groups=1, Tensor(a!) out) -> ()",
      "conv3d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[3] stride=1, "
      "str padding='valid', int[3] dilation=1, int groups=1, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
