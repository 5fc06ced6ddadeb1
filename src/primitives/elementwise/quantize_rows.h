#pragma once

#include <string_view>

#include "core/strided.h"
#include "primitives/activation.h"
#include "primitives/quantization.h"

namespace infini::ops {

// Quantizes `input`, or with a gate `gate(input, up)` rounded to their dtype. No tensor is empty.
struct QuantizeRows {
  static constexpr std::string_view kName = "quantize_rows";

  enum class Feature {
    kGate,
    kWholeTensorAmax,  // One dynamic scale for several rows. Never with a gate.
  };

  // The tensors of `Args::Rows`.
  enum Operand { kInput, kUp, kOut, kScales };

  struct Args {
    const Tensor& input;
    const Tensor& up;  // Laid out as `input` is, and without a gate `input` itself.
    const Gate* gate;
    const Quantization& quantization;
    const Tensor& out;

    StridedSpace<4> Rows() const {
      return StridedSpace<4>::Rows({&input, &up, &out, &quantization.scales});
    }
  };
};

inline Features FeaturesOf(const QuantizeRows::Args& args) {
  Features features(args.input.dtype(), args.out.dtype());
  if (args.gate != nullptr) features.Add(QuantizeRows::Feature::kGate).Add(args.gate->activation);
  return features.AddIf(args.quantization.NeedsWholeTensor(),
                        QuantizeRows::Feature::kWholeTensorAmax);
}

inline constexpr Features kGatedQuantization(kQuantizedTypes, QuantizeRows::Feature::kGate,
                                             kGateActivations);

}  // namespace infini::ops
