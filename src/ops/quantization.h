#pragma once

// What the operators with a quantized output check and lower alike.

#include <optional>

#include "core/check.h"
#include "core/context.h"
#include "primitives/quantization.h"

namespace infini::ops {

struct QuantizedOutput {
  // Of an operator's `Args`, which has these members.
  template <typename Args>
  static QuantizedOutput Of(const Args& args) {
    return {args.scale, args.scale_ub, args.use_ue8m0, args.out, args.scale_out};
  }

  // All but the shape of `out`, which the operator must have checked.
  void Check() const;
  // For a fused operator, which never sees all of its rows at once.
  void RequireScalesWithinRows() const;

  Quantization Lowered() const;
  // All that there is to do for an empty `out`: its dynamic scales are those of zeros.
  void FillScalesOfNothing(const Context& context) const;

  const std::optional<Tensor>& scale;
  const std::optional<Tensor>& scale_ub;
  bool use_ue8m0;
  const Tensor& out;
  const std::optional<Tensor>& scale_out;
};

}  // namespace infini::ops
