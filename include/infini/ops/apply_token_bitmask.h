#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// Sets the logits of the tokens that a grammar forbids to -inf, in place.
///
/// `logits` is `[B, V]` in any float dtype, and `bitmask` is int32 `[M, ceil(V / 32)]`. Token `v`
/// stays as it is if bit `v % 32` of word `v / 32` is set. Tokens past a narrower mask are
/// forbidden, and bits past `V` mean nothing.
///
/// Row `i` of the mask acts on row `indices[i]` of `logits`, or on none for -1. A row that is named
/// twice keeps what both allow. Without `indices` `[M]` it acts on row `i`, and `M <= B`. On a GPU,
/// an index out of range changes nothing and is reported by `check_errors`.
///
/// The mask is XGrammar's, and `indices` are vLLM's.
struct ApplyTokenBitmask : Operator<ApplyTokenBitmask> {
  static constexpr std::string_view kSchemas[] = {
      "apply_token_bitmask(Tensor(a!) logits, Tensor bitmask, Tensor? indices) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
