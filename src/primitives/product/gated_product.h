// The primitive behind `linear_silu_and_mul`.

#pragma once

#include <string_view>

#include "primitives/product/matrix_product.h"

namespace infini::ops {

// With `y` the result of `product`, rounded to the dtype, and `h = product.n / 2`:
// `product.out[i, j] = silu(y[i, j]) * y[i, h + j]`. So `out` has only `h` columns, and overlaps
// no input. The problem never arrives transposed.
struct GatedProduct {
  static constexpr std::string_view kName = "gated_product";

  struct Args {
    MatrixProduct::Args product;
  };
};

}  // namespace infini::ops
