#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = (scale_a * a) @ (scale_b * b) + bias`, on 8-bit factors.
///
/// `a` is `[M, K]` and `b` is `[K, N]`, fastest when column-major. `bias` is `[N]` and `out` is
/// `[M, N]`, both of `out_dtype`: fp16 or bf16. The scales are fp32, and each has one element, or
/// `[M, 1]` and `[1, N]`.
///
/// With int8 factors the product is exact, and `K` is at most 131071, so that a sum fits 32 bits.
/// With fp8 (e4m3fn) ones a scale may also cover a block of 128: `scale_a` may have `ceil(K / 128)`
/// columns, and `scale_b` as many rows and `ceil(N / 128)` columns.
///
/// Matches vLLM's `cutlass_scaled_mm`.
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
