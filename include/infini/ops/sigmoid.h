#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = 1 / (1 + exp(-input))`.
///
/// `input` and `out` have one shape and one dtype: fp16, bf16, fp32 or fp64. `out` may be exactly
/// `input`.
///
/// Matches `torch.sigmoid`.
struct Sigmoid : Operator<Sigmoid> {
  static constexpr std::string_view kSchemas[] = {"sigmoid(Tensor(a) input, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
