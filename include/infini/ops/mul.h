#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input * other`.
///
/// `input` and `other` broadcast to the shape of `out`, which may be exactly either of them. All
/// three have one dtype: fp16, bf16, fp32, fp64 or an integer. Integers wrap around.
///
/// Matches `torch.mul`.
struct Mul : Operator<Mul> {
  static constexpr std::string_view kSchemas[] = {
      "mul(Tensor(a) input, Tensor(a) other, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor other;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
