#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = linear(input, weight, bias)` on a weight that `pack_weight` packed in `format`, and then
/// `act_and_mul` if an `activation` is named.
///
/// `input` is `[..., K]`, `packed` is `[N, row_size]`, `bias` is `[N]`, and `out` is `[..., N]`, or
/// `[..., N / 2]` with an activation. All but `packed` are fp16, all bf16 or all fp32, and a kernel
/// may round the weights to that dtype. For experts, `packed` is `[E, N, row_size]`, `input` is
/// `[M, K]`, `bias` is `[E, N]`, and `offs` is as in `grouped_mm`.
///
/// `quantize_input` permits, and does not require, rounding the input to int8 with one scale for
/// each run of at most 256 values of a row. Bytes that were packed for another format, shape or
/// platform are a bad index.
struct QuantizedLinear : Operator<QuantizedLinear> {
  static constexpr std::string_view kSchemas[] = {
      "quantized_linear(Tensor input, Tensor packed, Tensor? bias, Tensor? offs, str format, "
      "bool quantize_input=False, str activation=\"\", float[] activation_params=[], "
      "Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor packed;
    std::optional<Tensor> bias;
    std::optional<Tensor> offs;
    std::string_view format;
    bool quantize_input;
    std::string_view activation;
    Span<Scalar> activation_params;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
