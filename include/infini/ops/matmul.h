#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = input @ other`.
///
/// `input` is `[..., M, K]`, `other` is `[..., K, N]` and `out` is `[..., M, N]`, where the leading
/// dimensions broadcast. Either factor may be a vector `[K]`, which leaves `M` or `N` out of `out`.
/// All are fp16, all bf16 or all fp32. Sums are kept in fp32 and rounded once. `out` may overlap no
/// input.
///
/// Matches `torch.matmul`.
struct Matmul : Operator<Matmul> {
  static constexpr std::string_view kSchemas[] = {
      "matmul(Tensor input, Tensor other, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    Tensor other;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
