#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `y = alpha * op(a) @ op(b) + beta * c`, where `op` transposes if its `trans_` flag is not 0.
///
/// `op(a)` is `[M, K]`, `op(b)` is `[K, N]` and `y` is `[M, N]`, each with or without a leading
/// batch dimension, which broadcasts. All are fp16, all bf16 or all fp32. `None` means 1 for
/// `alpha` and `beta`, and 0 for the flags.
///
/// `beta` scales `c`, never what `y` held: without `c`, `y` is overwritten whatever `beta` is. To
/// add to `y`, pass it as `c` too. `c` broadcasts to `y`, and is not read when `beta` is 0.
///
/// Without `y`, the result replaces `c`. `gemm(a, b, c)` sets `c = a @ b`, and in C++
/// `Gemm::Call(a, b)` returns that product.
///
/// Matches ONNX's `Gemm`, and in place BLAS's `gemm`.
struct Gemm : Operator<Gemm> {
  static constexpr std::string_view kSchemas[] = {
      "gemm(Tensor a, Tensor b, Tensor(a)? c, float? alpha, float? beta, int? trans_a, "
      "int? trans_b, Tensor(a!) y) -> ()",
      "gemm.overwrite(Tensor a, Tensor b, Tensor(a!) c) -> ()",
      "gemm.scaled(Tensor a, Tensor b, float? alpha, float? beta, Tensor(a!) c) -> ()",
      "gemm.transposed(Tensor a, Tensor b, float? alpha, float? beta, int? trans_a, int? trans_b, "
      "Tensor(a!) c) -> ()"};

  /// Every overload becomes this; those without `y` have `c` in both places.
  struct Args {
    Tensor a;
    Tensor b;
    std::optional<Tensor> c;
    double alpha;
    double beta;
    bool trans_a;
    bool trans_b;
    Tensor y;
  };

  static void Forward(const Context& context, const Arguments& arguments);
  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);

  template <typename Owner, typename Other>
  static auto MakeOutput(const Owner& a, const Other& b)
      -> decltype(Owner::Empty(Tensor::Shape(), a.dtype(), a.device())) {
    return Owner::Empty(OutputShape(a, b), a.dtype(), a.device());
  }

 private:
  static Tensor::Shape OutputShape(const Tensor& a, const Tensor& b);
};

}  // namespace infini::ops
