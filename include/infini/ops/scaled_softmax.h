#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = softmax(input * scale)`, over the last dimension.
///
/// \deprecated Use `scaled_softmax_infinilm`. This name will keep working.
struct ScaledSoftmax : Operator<ScaledSoftmax> {
  static constexpr std::string_view kSchemas[] = {
      "scaled_softmax(Tensor(a) input, float scale, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
