#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// `out[...] = src`.
///
/// `src` broadcasts to the shape of `out`. They may have any dtypes, and differing ones convert as
/// in `cast`. One of the two may be on the CPU while the other is on a GPU. Such a copy waits for
/// the stream, unless `non_blocking` is set and the CPU tensor is contiguous.
///
/// Matches `torch.Tensor.copy_`.
struct Copy : Operator<Copy> {
  static constexpr std::string_view kSchemas[] = {
      "copy(Tensor(a) src, bool non_blocking, Tensor(a!) out) -> ()"};
  static constexpr std::string_view kHostParameters[] = {"src", "out"};

  struct Args {
    Tensor src;
    bool non_blocking;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
