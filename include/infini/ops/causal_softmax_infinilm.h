#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The softmax of attention scores `[..., Q, K]` under a causal mask, with `Q <= K`.
///
/// Row `i` covers columns `j <= i + K - Q`. The other columns are 0, whatever `input` holds there.
/// `input` and `out` have one shape and one dtype: fp16, bf16 or fp32. `out` may be exactly
/// `input`.
///
/// Matches `torch.softmax` under a causal mask aligned at the bottom right.
struct CausalSoftmaxInfinilm : Operator<CausalSoftmaxInfinilm> {
  static constexpr std::string_view kSchemas[] = {
      "causal_softmax_infinilm(Tensor(a) input, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
