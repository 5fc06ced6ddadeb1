#pragma once

#include "infini/ops/make_output.h"
#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input + alpha * other`.
///
/// `input` and `other` broadcast to the shape of `out`, which may be exactly either of them. All
/// three have one dtype: fp16, bf16, fp32, fp64 or an integer. Integers wrap around, and take only
/// a whole `alpha`.
///
/// Matches `torch.add`.
struct Add : Operator<Add> {
  static constexpr std::string_view kSchemas[] = {
      "add(Tensor(a) input, Tensor(a) other, Scalar alpha=1, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor other;
    Scalar alpha;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);

  /// The output of a call without `out`.
  template <typename T, typename Other, typename Alpha = double,
            typename = std::enable_if_t<detail::kIsNumber<Alpha>>>
  static detail::Owner<T> MakeOutput(T& input, Other& other, const Alpha& /*alpha*/ = {}) {
    const Tensor first(input), second(other);
    Tensor::Shape shape(first.ndim() > second.ndim() ? first.ndim() : second.ndim(), 1);
    for (const Tensor* operand : {&first, &second}) {
      Tensor::Size* result = shape.end() - operand->ndim();
      for (const Tensor::Size size : operand->shape()) {
        if (size != 1) *result = size;
        ++result;
      }
    }
    return detail::EmptyLike<T>(first, shape);
  }
};

}  // namespace infini::ops
