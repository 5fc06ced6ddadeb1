#pragma once

#include <cmath>
#include <string_view>

#include "core/float_formats.h"
#include "infini/ops/tensor.h"
#include "primitives/indices.h"

namespace infini::ops {

// The `max_norm` of `embedding`: scales down, once, each row of `weight` that `indices` names.
struct LimitRowNorms {
  static constexpr std::string_view kName = "limit_row_norms";

  // A `p`-norm as a reduction: start from `Identity`, `Combine` each element's `Term`, `Finish`.
  struct Limit {
    INFINI_OPS_HOST_DEVICE double Identity() const { return p == -HUGE_VAL ? HUGE_VAL : 0; }

    INFINI_OPS_HOST_DEVICE double Term(double x) const {
      if (p == 2) return x * x;
      if (p == 0) return x != 0 ? 1 : 0;
      return IsExtreme() ? fabs(x) : pow(fabs(x), p);
    }

    // NaN wins.
    INFINI_OPS_HOST_DEVICE double Combine(double a, double b) const {
      if (!IsExtreme() || std::isnan(a) || std::isnan(b)) return a + b;
      return p > 0 ? fmax(a, b) : fmin(a, b);
    }

    // What to multiply the row by.
    INFINI_OPS_HOST_DEVICE float Finish(double total) const {
      const double norm = p == 0 || IsExtreme() ? total : pow(total, 1 / p);
      return norm > max_norm ? static_cast<float>(max_norm / (norm + 1e-7)) : 1.0F;
    }

    INFINI_OPS_HOST_DEVICE bool IsExtreme() const { return fabs(p) == HUGE_VAL; }

    double max_norm;
    double p;
  };

  struct Args {
    const Tensor& weight;
    const Tensor& indices;
    Limit limit;
  };
};

inline Features FeaturesOf(const LimitRowNorms::Args& args) {
  return Features(args.weight.dtype(), args.indices.dtype());
}

}  // namespace infini::ops
