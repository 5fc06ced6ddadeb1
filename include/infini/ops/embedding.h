#pragma once

#include <utility>

#include "infini/ops/make_output.h"
#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = weight[indices]`.
///
/// `weight` is `[V, D]` in fp16, bf16 or fp32, `indices` has any shape in int32 or int64, and `out`
/// is `[*indices.shape, D]`. The indices may also come first, named `input`. `padding_idx`, which
/// must be in `[-V, V)`, `scale_grad_by_freq` and `sparse` do not change the result. On a GPU, an
/// index out of range gives a row of zeros and is reported by `check_errors`.
///
/// With `max_norm`, each looked-up row whose `norm_type`-norm exceeds it is first scaled once, in
/// `weight` itself, by `max_norm / (norm + 1e-7)`.
///
/// Matches `torch.embedding` and `torch.nn.functional.embedding`.
struct Embedding : Operator<Embedding> {
  static constexpr std::string_view kSchemas[] = {
      "embedding(Tensor weight, Tensor indices, int padding_idx=-1, bool "
      "scale_grad_by_freq=False, bool sparse=False, Tensor(a!) out) -> ()",
      "embedding.input_first(Tensor input, Tensor weight, int padding_idx=-1, bool "
      "scale_grad_by_freq=False, bool sparse=False, Tensor(a!) out) -> ()",
      "embedding.max_norm(Tensor input, Tensor(b!) weight, int? padding_idx, float? max_norm, "
      "float norm_type, bool scale_grad_by_freq, bool sparse, Tensor(a!) out) -> ()"};
  static constexpr std::pair<std::string_view, std::string_view> kWrittenOnlyWith[] = {
      {"weight", "max_norm"}};

  struct Args {
    Tensor weight;
    Tensor indices;
    std::int64_t padding_idx;
    bool scale_grad_by_freq;
    bool sparse;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Forward(const Context& context, const Arguments& arguments);

  /// The output of a call without `out`.
  template <typename T, typename Second, typename... Options,
            typename = std::enable_if_t<(!detail::kIsTensorLike<Options> && ...)>>
  static detail::Owner<T> MakeOutput(T& first, Second& second, Options&... /*options*/) {
    Tensor weight(first), indices(second);
    if (weight.dtype() == DataType::kInt32 || weight.dtype() == DataType::kInt64) {
      std::swap(weight, indices);
    }
    Tensor::Shape shape = indices.shape();
    shape.push_back(weight.ndim() == 2 ? weight.size(1) : 0);
    return detail::EmptyLike<T>(weight, shape);
  }
};

}  // namespace infini::ops
