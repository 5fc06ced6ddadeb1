#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = exp(input) / sum(exp(input))`, along `dim`.
///
/// `out` has the shape of `input`, and is fp16, bf16, fp32 or fp64. With `dtype`, which `out` must
/// have, `input` is first cast to it; without, the two have one dtype. `out` may be exactly
/// `input`.
///
/// Matches `torch.softmax`.
struct Softmax : Operator<Softmax> {
  static constexpr std::string_view kSchemas[] = {
      "softmax(Tensor(a) input, int dim, ScalarType? dtype, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    std::int64_t dim;
    std::optional<DataType> dtype;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
