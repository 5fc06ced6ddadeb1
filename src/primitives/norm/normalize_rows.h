#pragma once

#include <optional>
#include <string_view>

#include "core/features.h"
#include "core/strided.h"
#include "infini/ops/tensor.h"
#include "primitives/quantization.h"

namespace infini::ops {

// The primitive behind every RMS norm. With a residual, `sum = input + residual` is rounded,
// stored and normalized; without, `input` is. Each output may be exactly an input.
struct NormalizeRows {
  static constexpr std::string_view kName = "normalize_rows";

  enum class Feature { kResidual, kWeightBias, kQuantizedOut };

  // The tensors of `Args::Rows`.
  enum Operand { kInput, kOut, kResidual, kSum, kScales };
  static constexpr int kOperands = 5;
  using Space = StridedSpace<kOperands>;

  struct Args {
    const Tensor& input;
    const Tensor* residual;
    const Tensor* weight;  // Of any float dtype. Null for a factor of 1, whatever the bias.
    float eps;
    const Tensor& out;
    const Tensor* sum;  // Given exactly when `residual` is.
    float weight_bias = 0;
    // `out` is then fp8 or int8, and the result is rounded to the input's dtype on its way there.
    // A dynamic scale is never for the whole tensor.
    const Quantization* quantization = nullptr;

    // What to add to each weight. Adding -0, unlike 0, changes no number.
    float WeightAddend() const {
      return weight != nullptr && weight_bias != 0 ? weight_bias : -0.0F;
    }

    // `out` stands in for one that the call lacks.
    const Tensor& operator[](Operand operand) const {
      if (operand == kInput) return input;
      if (operand == kScales && quantization != nullptr) return quantization->scales;
      if (operand == kOut || operand == kScales || residual == nullptr) return out;
      return operand == kResidual ? *residual : *sum;
    }

    Space Rows() const {
      return Space::Rows({&input, &out, &(*this)[kResidual], &(*this)[kSum], &(*this)[kScales]});
    }
  };
};

inline Features FeaturesOf(const NormalizeRows::Args& args) {
  using Feature = NormalizeRows::Feature;
  const Tensor& weight = args.weight != nullptr ? *args.weight : args.input;
  return Features(args.input.dtype(), args.out.dtype(), weight.dtype())
      .AddIf(args.residual != nullptr, Feature::kResidual)
      .AddIf(args.WeightAddend() != 0, Feature::kWeightBias)
      .AddIf(args.quantization != nullptr, Feature::kQuantizedOut);
}

// Every call but those with a quantized output, and what those add.
inline constexpr Features kFloatNorms(kFloats, DataType::kFloat64,
                                      NormalizeRows::Feature::kResidual,
                                      NormalizeRows::Feature::kWeightBias);
inline constexpr Features kQuantizedNorms(kQuantizedTypes, NormalizeRows::Feature::kQuantizedOut);

}  // namespace infini::ops
