#pragma once

#include "infini/ops/make_output.h"
#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = silu(input[..., :d]) * input[..., d:]`.
///
/// `input` is `[..., 2 * d]` and `out` is `[..., d]`, both fp16, both bf16 or both fp32.
///
/// Matches vLLM's `silu_and_mul`.
struct SiluAndMul : Operator<SiluAndMul> {
  static constexpr std::string_view kSchemas[] = {
      "silu_and_mul(Tensor input, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);

  /// The output of a call without `out`.
  template <typename T>
  static detail::Owner<T> MakeOutput(T& input) {
    const Tensor view(input);
    Tensor::Shape shape = view.shape();
    if (!shape.empty()) shape.back() /= 2;
    return detail::EmptyLike<T>(view, shape);
  }
};

}  // namespace infini::ops
