#pragma once

// From the product of a query and a key to its score: scale, soft cap, ALiBi and mask. Every kernel
// scores with these functions, and itself hides the keys outside `VisibleKeys`.
//
// `Real` is `float` or a vector of floats, and `Math` gives the back end's `Tanh` and `Abs` of it.

#include <cstdint>
#include <type_traits>

#include "core/float_formats.h"
#include "primitives/attention/attention.h"

// Unrolling keeps a GPU's scores in registers.
#if defined(__CUDACC__) || defined(__HIPCC__) || defined(__MUSACC__) || defined(__MACACC__)
#define INFINI_OPS_UNROLL _Pragma("unroll")
#else
#define INFINI_OPS_UNROLL _Pragma("GCC unroll 4")
#endif

namespace infini::ops::attention {

// The factor on the products with one KV head.
INFINI_OPS_HOST_DEVICE float ScaleOf(const Attention::Args& args, int kv_head) {
  return args.scale * args.q_scale.At(0, kv_head, 1.0F) * args.k_scale.At(0, kv_head, 1.0F);
}

// Whether a score is the product times `ScaleOf`, and nothing more.
INFINI_OPS_HOST_DEVICE bool OnlyScales(const Attention::Args& args) {
  return !(args.softcap > 0) && args.alibi_slopes.data == nullptr && args.mask.data == nullptr;
}

// Turns products into scores, up to the mask. For ALiBi, `slope_of(i)` is the slope of the head of
// `scores[i]`, and `distance_of(i)` the difference between its query's position and its key's.
template <typename Math, typename Real, int kCount, typename SlopeOf, typename DistanceOf>
INFINI_OPS_HOST_DEVICE void ApplyScore(Real (&scores)[kCount], const Attention::Args& args,
                                       float scale, const SlopeOf& slope_of,
                                       const DistanceOf& distance_of) {
  INFINI_OPS_UNROLL
  for (int i = 0; i < kCount; ++i) scores[i] *= scale;
  if (args.softcap > 0) {
    INFINI_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores[i] = args.softcap * Math::Tanh(scores[i] * args.inverse_softcap);
    }
  }
  if (args.alibi_slopes.data != nullptr) {
    INFINI_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] -= slope_of(i) * Math::Abs(distance_of(i));
  }
}

// A score under its element of the mask: a byte of a bool mask, or a float to add. A hidden key
// gets -inf even if its score is NaN.
template <typename Real, typename Element>
INFINI_OPS_HOST_DEVICE Real Masked(Real score, Element element) {
  if constexpr (std::is_same_v<Element, uint8_t>) {
    return element == 0 ? kNoScore : score;
  } else if constexpr (std::is_same_v<Element, Real>) {
    return element == kNoScore ? element : score + element;
  } else {
    return Masked(score, ToFloat(element));
  }
}

}  // namespace infini::ops::attention
