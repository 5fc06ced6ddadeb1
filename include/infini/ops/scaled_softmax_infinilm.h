#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = softmax(input * scale)`, over the last dimension.
///
/// `input` and `out` have one shape and one dtype: fp16, bf16, fp32 or fp64. `scale` is any finite
/// number. `out` may be exactly `input`. A row's result does not depend on the other rows.
///
/// Matches `torch.softmax(input * scale, -1)`.
struct ScaledSoftmaxInfinilm : Operator<ScaledSoftmaxInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "scaled_softmax_infinilm(Tensor(a) input, float scale, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    double scale;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
