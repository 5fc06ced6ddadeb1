#pragma once

#include <optional>
#include <string_view>

#include "core/features.h"
#include "core/strided.h"
#include "infini/ops/tensor.h"

namespace infini::ops {

// The primitive behind every RMS norm. With a residual, `sum = input + residual` is rounded,
// stored and normalized; without, `input` is. Each output may be exactly an input.
struct NormalizeRows {
  static constexpr std::string_view kName = "normalize_rows";

  enum class Feature { kResidual };

  // The tensors of `Args::Rows`.
  enum Operand { kInput, kOut, kResidual, kSum };

  struct Args {
    const Tensor& input;
    const Tensor* residual;
    const Tensor* weight;  // Null for ones.
    float eps;
    const Tensor& out;
    const Tensor* sum;  // Given exactly when `residual` is.

    const Tensor& operator[](Operand operand) const {
      if (operand == kInput) return input;
      if (operand == kOut || residual == nullptr) return out;
      return operand == kResidual ? *residual : *sum;
    }

    StridedSpace<4> Rows() const {
      return StridedSpace<4>::Rows({&input, &out, &(*this)[kResidual], &(*this)[kSum]});
    }
  };
};

inline Features FeaturesOf(const NormalizeRows::Args& args) {
  return Features(args.input.dtype())
      .AddIf(args.residual != nullptr, NormalizeRows::Feature::kResidual);
}

}  // namespace infini::ops
