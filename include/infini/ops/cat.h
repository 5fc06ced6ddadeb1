#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out` is `tensors` joined along `dim`.
///
/// All have one dtype, which may be any, and agree in the other dimensions. A tensor of shape `[0]`
/// is passed over, whatever the rank of the rest.
///
/// Matches `torch.cat`.
struct Cat : Operator<Cat> {
  static constexpr std::string_view kSchemas[] = {
      "cat(Tensor[] tensors, int dim=0, Tensor(a!) out) -> ()"};

  struct Args {
    Span<Value> tensors;
    std::int64_t dim;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
