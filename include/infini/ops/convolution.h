#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The convolution of `input` with `weight` over 1, 2 or 3 spatial dimensions, or its transpose.
///
/// `input` is `[N, C_in, ...]`, `bias` is `[C_out]` and `out` is `[N, C_out, ...]`. `weight` is
/// `[C_out, C_in / groups, ...]`, or `[C_in, C_out / groups, ...]` if `transposed`. Each list has
/// one number for each spatial dimension, or one for all. Along one of these, `out` has
/// `(size + 2 * padding - span) / stride + 1` elements, where `span = dilation * (kernel - 1) + 1`.
/// If `transposed`, it has `(size - 1) * stride - 2 * padding + span + output_padding`.
///
/// All tensors are fp16, all bf16 or all fp32. Sums are kept in fp32 and rounded once. Other dtypes
/// go to the PyTorch backend. `out` may overlap no input.
///
/// Matches `torch.convolution`.
struct Convolution : Operator<Convolution> {
  static constexpr std::string_view kSchemas[] = {
      "convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
      "int[] dilation, bool transposed, int[] output_padding, int groups, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
