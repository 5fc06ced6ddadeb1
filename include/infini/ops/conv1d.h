#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The `convolution` of a sequence, or of a batch of them.
///
/// `input` is `[N, C_in, L]` and `weight` is `[C_out, C_in / groups, K]`.
/// `input` and `out` may both leave out the `N`. `padding` may also be `"valid"`, for none, or
/// `"same"`, which keeps the input's size and needs a `stride` of 1.
///
/// Matches `torch.nn.functional.conv1d`.
struct Conv1d : Operator<Conv1d> {
  static constexpr std::string_view kSchemas[] = {
      "conv1d(Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=1, int[1] padding=0, "
      "int[1] dilation=1, int groups=1, Tensor(a!) out) -> ()",
      "conv1d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=1, "
      "str padding='valid', int[1] dilation=1, int groups=1, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
