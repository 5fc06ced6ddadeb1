#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out[...] = value`.
///
/// `out` has any dtype and the shape of `input`, which is not read. `value` is a number that the
/// dtype can hold, or a tensor of one element, which converts as in `cast`.
///
/// Matches `torch.fill`.
struct Fill : Operator<Fill> {
  static constexpr std::string_view kSchemas[] = {
      "fill(Tensor(a) input, Scalar value, Tensor(a!) out) -> ()",
      "fill.Tensor(Tensor(a) input, Tensor value, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Value value;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
