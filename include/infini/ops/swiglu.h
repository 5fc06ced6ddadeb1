#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input * silu(gate)`.
///
/// All three have one shape, and are fp16, bf16 or fp32. `out` may be exactly `input` or `gate`.
///
/// \deprecated Use `silu_and_mul`, which takes `gate` and `input` as the two halves of one tensor.
/// This operator will keep working.
struct Swiglu : Operator<Swiglu> {
  static constexpr std::string_view kSchemas[] = {
      "swiglu(Tensor(a) input, Tensor(a) gate, Tensor(a!) out) -> ()"};

  static void Forward(const Context& context, const Arguments& arguments);
};

}  // namespace infini::ops
