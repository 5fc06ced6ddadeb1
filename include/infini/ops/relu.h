#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = max(input, 0)`; NaN stays NaN.
///
/// `input` and `out` have one shape and one dtype: fp16, bf16, fp32, fp64 or an integer. `out` may
/// be exactly `input`.
///
/// Matches `torch.relu`.
struct Relu : Operator<Relu> {
  static constexpr std::string_view kSchemas[] = {"relu(Tensor(a) input, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
