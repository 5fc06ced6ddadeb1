#pragma once

#include <string_view>

#include "core/features.h"
#include "core/strided.h"
#include "infini/ops/tensor.h"
#include "primitives/activation.h"
#include "primitives/quantization.h"

namespace infini::ops {

// The primitive behind every norm. Each output may be exactly an input.
struct NormalizeRows {
  static constexpr std::string_view kName = "normalize_rows";

  enum class Feature { kResidual, kWeightBias, kQuantizedOut, kGate, kMean, kBias };

  // A call has at most one of a residual, a gate and a mean. Only the first two forms take a
  // `weight_bias` or a quantized output.
  enum class Form {
    kPlain,
    kResidual,  // `sum = input + residual` is rounded, stored and normalized.
    kGated,     // The result is multiplied by `activation(gate)`.
    kCentered,  // The row's mean is subtracted first, and any `bias` is added last.
  };

  // The tensors of `Args::Rows`. The other input is the residual or the gate.
  enum Operand { kInput, kOut, kOther, kSum, kScales };
  static constexpr int kOperands = 5;
  using Space = StridedSpace<kOperands>;

  struct Args {
    const Tensor& input;
    const Tensor* residual;
    const Tensor* weight;  // Of any float dtype. Null for a factor of 1, whatever `weight_bias` is.
    float eps;
    const Tensor& out;
    const Tensor* sum = nullptr;  // Given exactly when `residual` is.
    float weight_bias = 0;
    // `out` is then fp8 or int8, and the result is rounded to the input's dtype on its way there.
    // A dynamic scale is never for the whole tensor.
    const Quantization* quantization = nullptr;
    const Tensor* gate = nullptr;
    Activation activation = Activation::kSilu;  // Or `kSigmoid`.
    bool subtracts_mean = false;
    const Tensor* bias = nullptr;  // Of any float dtype.

    Form form() const {
      if (residual != nullptr) return Form::kResidual;
      if (gate != nullptr) return Form::kGated;
      return subtracts_mean ? Form::kCentered : Form::kPlain;
    }

    // What to add to each weight. Adding -0, unlike 0, changes no number.
    float WeightAddend() const {
      return weight != nullptr && weight_bias != 0 ? weight_bias : -0.0F;
    }

    // `out` stands in for one that the call lacks.
    const Tensor& operator[](Operand operand) const {
      if (operand == kInput) return input;
      if (operand == kScales && quantization != nullptr) return quantization->scales;
      if (operand == kOther && gate != nullptr) return *gate;
      if (operand == kOut || operand == kScales || residual == nullptr) return out;
      return operand == kOther ? *residual : *sum;
    }

    Space Rows() const {
      return Space::Rows({&input, &out, &(*this)[kOther], &(*this)[kSum], &(*this)[kScales]});
    }
  };
};

inline Features FeaturesOf(const NormalizeRows::Args& args) {
  using Feature = NormalizeRows::Feature;
  const Tensor& weight = args.weight != nullptr ? *args.weight : args.input;
  const Tensor& bias = args.bias != nullptr ? *args.bias : args.input;
  return Features(args.input.dtype(), args.out.dtype(), weight.dtype(), bias.dtype())
      .AddIf(args.residual != nullptr, Feature::kResidual)
      .AddIf(args.WeightAddend() != 0, Feature::kWeightBias)
      .AddIf(args.quantization != nullptr, Feature::kQuantizedOut)
      .AddIf(args.gate != nullptr, Features(Feature::kGate, args.activation))
      .AddIf(args.subtracts_mean, Feature::kMean)
      .AddIf(args.bias != nullptr, Feature::kBias);
}

// The first two forms with a float output, and what each other kind of call adds.
inline constexpr Features kFloatNorms(kFloats, DataType::kFloat64,
                                      NormalizeRows::Feature::kResidual,
                                      NormalizeRows::Feature::kWeightBias);
inline constexpr Features kQuantizedNorms(kQuantizedTypes, NormalizeRows::Feature::kQuantizedOut);
inline constexpr Features kGatedNorms(NormalizeRows::Feature::kGate, Activation::kSilu,
                                      Activation::kSigmoid);
inline constexpr Features kCenteredNorms(NormalizeRows::Feature::kMean,
                                         NormalizeRows::Feature::kBias);

}  // namespace infini::ops
