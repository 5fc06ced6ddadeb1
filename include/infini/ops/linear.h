#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input @ weight.T + bias`.
///
/// `input` is `[..., K]`, `weight` is `[N, K]` and `out` is `[..., N]`; a `weight` of `[K]` leaves
/// out the `N`. `bias` is `[N]`, or anything else that broadcasts to `out`. All are fp16, all bf16
/// or all fp32, but `out` may always be fp32, as for logits. Sums are kept in fp32 and rounded
/// once, but on NVIDIA cuBLASLt may round the product before it adds a `bias` that is a whole
/// matrix. `out` may overlap no input.
///
/// Matches `torch.nn.functional.linear`.
struct Linear : Operator<Linear> {
  static constexpr std::string_view kSchemas[] = {
      "linear(Tensor input, Tensor weight, Tensor? bias=None, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor weight;
    std::optional<Tensor> bias;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
