#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input`, converted to the dtype of `out`.
///
/// The two have one shape and any dtypes. Floats round to nearest even, and lose their fraction on
/// the way to an integer; integers wrap around; whatever is not zero is true; a complex number
/// gives its real part. A float that the integer type cannot hold gives an unspecified value.
///
/// Matches `torch.Tensor.to`.
struct Cast : Operator<Cast> {
  static constexpr std::string_view kSchemas[] = {"cast(Tensor(a) input, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
