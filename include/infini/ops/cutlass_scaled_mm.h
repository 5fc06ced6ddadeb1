#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = scale_a * scale_b * (a @ b) + bias`, with an exact integer product.
///
/// `a` is int8 `[M, K]` and `b` is int8 `[K, N]`, fastest when column-major. `K` is at most 131071,
/// so that a sum fits 32 bits. The scales are fp32, and each has one element, or `[M, 1]` and
/// `[1, N]`. `bias` is `[N]` and `out` is `[M, N]`, both of `out_dtype`: fp16 or bf16.
///
/// Matches vLLM's `cutlass_scaled_mm` for int8.
struct CutlassScaledMm : Operator<CutlassScaledMm> {
  static constexpr std::string_view kSchemas[] = {
      "cutlass_scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, "
      "ScalarType out_dtype, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor a;
    Tensor b;
    Tensor scale_a;
    Tensor scale_b;
    std::optional<Tensor> bias;
    DataType out_dtype;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
