#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Rounds a float weight to the nearest values of `format`, and packs it as `pack_weight` does.
///
/// `weight` is fp16, bf16 or fp32, `[N, K]` or `[E, N, K]`. `packed` is uint8, with
/// `packed_row_size(format, N, K, device)` in place of `K`. `format` is one of these:
///
/// - `int{b}_g{G}_{f16 or bf16}[_zp][_perm]`. A group's `2^b` codes span twice its largest
///   magnitude, or with `_zp` its range and zero. The scale is rounded up, so each weight is within
///   half a scale of its code. `_perm` keeps the columns in their order.
/// - `fp8` or `fp8_g128`. The largest magnitude of a row, or of each 128 of its weights, is 448.
/// - `q8_0` or `q4_0`, with the values that `gguf.quantize` gives.
///
/// Scales are finite, and come from the finite weights alone. A weight that lies beyond the codes,
/// such as an infinity, gets the last one. NaN becomes 0, but stays NaN in fp8.
struct QuantizeWeight : Operator<QuantizeWeight> {
  static constexpr std::string_view kSchemas[] = {
      "quantize_weight(Tensor weight, str format, Tensor(a!) packed) -> ()"};

  struct Args {
    Tensor weight;
    std::string_view format;
    Tensor packed;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
