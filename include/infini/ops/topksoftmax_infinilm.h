#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The `topk` largest of `softmax(input)` in each row of `[T, E]`: fp32 `values`, divided by their
/// sum if `norm` is set, and their `indices`.
struct TopksoftmaxInfinilm : Operator<TopksoftmaxInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "topksoftmax_infinilm(Tensor input, int topk, bool norm, Tensor(a!) values, Tensor(b!) "
      "indices) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
