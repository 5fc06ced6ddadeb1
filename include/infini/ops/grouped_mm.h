#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out[r] = mat_a[r] @ mat_b[e] + bias[e]` for each row `r` from `offs[e - 1]` up to `offs[e]`.
///
/// `mat_a` is `[M, K]`, `mat_b` is `[E, K, N]` and fastest with `K` contiguous, `bias` is `[E, N]`
/// and `out` is `[M, N]`. `offs` is `[E]`, and is read on the device. A group may be empty, and
/// rows past the last end become 0. An end that decreases or exceeds `M` is a bad index.
///
/// All are fp16, all bf16 or all fp32. Or both factors are fp8 (e4m3fn), with the scales of
/// `cutlass_scaled_mm` and a leading `E` on `scale_b`; `bias` and `out` are then fp16 or bf16.
///
/// Matches `torch.nn.functional.grouped_mm` on a 2-D and a 3-D factor.
struct GroupedMm : Operator<GroupedMm> {
  static constexpr std::string_view kSchemas[] = {
      "grouped_mm(Tensor mat_a, Tensor mat_b, Tensor offs, Tensor? bias=None, "
      "Tensor? scale_a=None, Tensor? scale_b=None, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor mat_a;
    Tensor mat_b;
    Tensor offs;
    std::optional<Tensor> bias;
    std::optional<Tensor> scale_a;
    std::optional<Tensor> scale_b;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
