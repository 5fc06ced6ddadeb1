#pragma once

// How much of the way from a product to its score the softmax's temperature can stand for.

#include <cstdint>

#include "gpu/attention/sm80/tile/softmax.cuh"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

struct Scoring {
  enum class Kind : std::int8_t {
    kProduct,  // The scale is the temperature.
    kTanh,     // Of the product times `factor`. The soft cap is the temperature.
    kGeneral,  // `factor` is the scale, and the temperature 1.
  };

  INFINI_OPS_HOST_DEVICE static Scoring Of(const Attention::Args& args, float scale) {
    const bool adds = args.alibi_slopes.data != nullptr ||
                      (args.mask.data != nullptr && args.mask_dtype != DataType::kBool);
    const bool caps = args.softcap > 0;
    const float temperature = caps ? args.softcap : scale;
    if (adds || !Temperature::CanBe(scale) || !Temperature::CanBe(temperature)) {
      return {Temperature::Of(1), scale, Kind::kGeneral};
    }
    return {Temperature::Of(temperature), scale * args.inverse_softcap,
            caps ? Kind::kTanh : Kind::kProduct};
  }

  Temperature temperature;
  float factor;
  Kind kind;
};

}  // namespace infini::ops::gpu::prefill
