#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Writes the weights that `pack_weight` packed, each rounded to the dtype of `out`.
///
/// `packed` is `[N, row_size]` and `out` is `[N, K]`, or both have a leading `E`. With `indices`,
/// which experts do not take, `out` is `[..., K]` and gets those rows, as in `embedding`. `out` is
/// fp16, bf16 or fp32. Bytes that were packed for another format, shape or platform are a bad
/// index.
struct Dequantize : Operator<Dequantize> {
  static constexpr std::string_view kSchemas[] = {
      "dequantize(Tensor packed, Tensor? indices, str format, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor packed;
    std::optional<Tensor> indices;
    std::string_view format;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
