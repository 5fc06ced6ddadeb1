#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The index of the first maximum along `dim`, or of the flattened `input` if `dim` is `None`.
///
/// `input` has a float or signed integer dtype, or uint8, and NaN beats every number. `out` is
/// int64 or int32, shaped as `input` without the reduced dimensions, or with each of size 1 if
/// `keepdim` is set.
///
/// Matches `torch.argmax`.
struct Argmax : Operator<Argmax> {
  static constexpr std::string_view kSchemas[] = {
      "argmax(Tensor input, int? dim, bool keepdim, Tensor(a!) out) -> ()"};

  struct Args {
    Tensor input;
    std::optional<std::int64_t> dim;
    bool keepdim;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
