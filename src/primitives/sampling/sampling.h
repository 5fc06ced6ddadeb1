#pragma once

// The primitive that every sampler lowers to, and the arithmetic that all its kernels share.
//
// Tokens are ordered by descending logit, the lower id first on ties. Each has an integer mass, its
// probability over the best token's, times 2^31. Integer sums do not depend on their order, so a
// kernel may split a row as it likes. Top-k, top-p and the draw all ask one question, which needs
// no sort: at which token does a running total, of tokens or of mass, reach a goal? Min-p needs
// no search: it is the depth from which tokens have no mass.

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "core/float_formats.h"
#include "primitives/order_key.h"
#include "primitives/sampling/operands.h"

namespace infini::ops {
namespace sampling {

// Tokens first fall into bins by their depth, the distance below the best logit, which spreads a
// real vocabulary far more evenly than the bits of a float do. Past the last bin, mass rounds to 0.
inline constexpr int kBinsPerOctave = 64;
inline constexpr int kBins = 32 * kBinsPerOctave;
inline constexpr float kBestMass = 0x1p31F;

// Adding this and taking it away again rounds a mass to an integer without converting it.
inline constexpr float kRounder = 0x1p23F;

inline constexpr float kBinsPerNat = kLog2E * kBinsPerOctave;
inline constexpr auto kBinsPerNatError =
    static_cast<float>(kBinsPerNat - 1.4426950408889634 * kBinsPerOctave);

// Turns a distance between logits into bins.
INFINI_OPS_HOST_DEVICE float DepthScaleAt(float temperature) {
  const float scale = kBinsPerNat / fabsf(temperature);
  return scale < FLT_MAX ? scale : FLT_MAX;
}

// The least depth that min-p drops. One rounding of a deep limit is already 7e-7 of a probability,
// so the exponent joins last, and the limit shares the error of the tokens' scale.
INFINI_OPS_HOST_DEVICE float DepthOfMinP(float min_p, float temperature) {
  if (!(min_p > 0)) return kBins;
  if (min_p >= 1) return FLT_MIN;
  // Half a step of the deepest limits. It centres those, and keeps a token just at a shallow one.
  constexpr float kMargin = 0x1p-14F / kBinsPerOctave;
  int exponent = 0;
  const float fraction = log2f(frexpf(min_p, &exponent));
  const auto whole = static_cast<float>(exponent);
  const float drift =
      (fmaf(fabsf(temperature), DepthScaleAt(temperature), -kBinsPerNat) + kBinsPerNatError) /
      kBinsPerNat;
  const float depth =
      (whole + (fraction + ((whole + fraction) * drift - kMargin))) * -kBinsPerOctave;
  if (depth < FLT_MIN) return FLT_MIN;
  return depth < kBins ? depth : kBins;
}

// What a running total adds up.
enum class Measure { kCount, kMass };

// The token at which a running total reaches its goal, and the total without and with it.
struct Cut {
  OrderKey key;
  std::uint64_t before;
  std::uint64_t through;
};

enum class Filter : std::int8_t {
  kTopKFirst,  // Top-p is a share of what top-k keeps.
  kJoint,      // Top-p is a share of the whole row.
  kClipped,    // As `kJoint`, but the last token keeps only the mass that top-p still needs.
};

// How one row is sampled.
struct Settings {
  INFINI_OPS_HOST_DEVICE bool HasTopK(std::int64_t vocabulary) const {
    return k > 0 && k < vocabulary;
  }

  INFINI_OPS_HOST_DEVICE bool NeedsWholeMass() const {
    return filter != Filter::kTopKFirst && !p.IsWhole();
  }

  // A NaN temperature would make the whole row NaN.
  INFINI_OPS_HOST_DEVICE bool IsGreedy() const {
    return k == 1 || p.IsZero() || !(temperature > 0 || temperature < 0);
  }

  // A negative temperature reverses the order.
  INFINI_OPS_HOST_DEVICE float Sign() const { return temperature < 0 ? -1.0F : 1.0F; }

  INFINI_OPS_HOST_DEVICE float DepthScale() const { return DepthScaleAt(temperature); }

  // The mass that top-p asks for, at most `top_k_mass`.
  INFINI_OPS_HOST_DEVICE std::uint64_t TopPGoal(std::uint64_t top_k_mass,
                                                std::uint64_t whole_mass) const {
    const std::uint64_t goal = p.ShareOf(NeedsWholeMass() ? whole_mass : top_k_mass);
    return goal < top_k_mass ? goal : top_k_mass;
  }

  // The running mass at which the drawn token lies. Top-p keeps at most one token's mass beyond its
  // goal, so a draw up to that bound needs no search for the last token kept. It overshoots often
  // only where few tokens hold the mass, and searches are cheap there.
  INFINI_OPS_HOST_DEVICE std::uint64_t FirstDraw(std::uint64_t top_p_goal,
                                                 std::uint64_t top_k_mass) const {
    if (filter == Filter::kClipped) return given_draw.ShareOf(top_p_goal);
    const std::uint64_t bound = top_p_goal + static_cast<std::uint64_t>(kBestMass);
    return MultiplyHigh(random.low, bound < top_k_mass ? bound : top_k_mass) + 1;
  }

  // Replaces a first draw that overshot, which leaves every kept token its exact share.
  INFINI_OPS_HOST_DEVICE std::uint64_t SecondDraw(std::uint64_t kept_mass) const {
    return MultiplyHigh(random.high, kept_mass) + 1;
  }

  std::int64_t k;
  Fraction p;
  float too_deep;  // No token of this depth or more is kept.
  float temperature;
  Filter filter;
  Fraction given_draw;  // `kClipped` takes it in place of `random`.
  PhiloxBlock random;
};

inline constexpr Settings kUnfiltered{0, {UINT64_MAX}, kBins, 1, Filter::kTopKFirst, {0}, {}};

// The settings of every row.
struct Filters {
  // A row's settings come in parts, so that a GPU can wait for their loads side by side.
  static constexpr int kSettingParts = 4;

  INFINI_OPS_HOST_DEVICE void ReadSettings(std::int64_t row, int part, Settings& settings) const {
    if (part == 0) {
      settings.k = k ? k.Integer(row) : common.k;
    } else if (part == 1) {
      settings.p = p ? p.Part(row) : common.p;
    } else if (part == 2) {
      settings.too_deep =
          min_p ? DepthOfMinP(min_p.Real(row), TemperatureOf(row)) : common.too_deep;
    } else {
      settings.temperature = TemperatureOf(row);
      settings.filter = common.filter;
      settings.given_draw = common.given_draw;
    }
  }

  INFINI_OPS_HOST_DEVICE float TemperatureOf(std::int64_t row) const {
    return temperature ? temperature.Real(row) : common.temperature;
  }

  // Whether any row may have one.
  bool HasTopK() const { return k || common.k > 0; }
  bool HasTopP() const { return p || !common.p.IsWhole(); }

  Settings common = kUnfiltered;  // For whatever has no column.
  Column k{}, p{}, min_p{}, temperature{};
};

// All parts of a row's settings, from `Filters` or the sampler's `Args`.
template <typename Source>
Settings SettingsOf(const Source& source, std::int64_t row) {
  Settings settings{};
  for (int part = 0; part < Source::kSettingParts; ++part) source.ReadSettings(row, part, settings);
  return settings;
}

enum class Feature {
  kTopK,
  kTopP,
  kMinP,
  kTemperature,
  kJointFilter,
  kClippedFilter,
  kDoubleSettings,  // A column of fp64, where the dtype itself stands for fp64 logits.
  kIndices,
  kSeedTensors,
};

Features FeaturesOf(const Filters& filters);

// For logits of fp16, bf16 or fp32, in the order of `Filter::kTopKFirst`.
inline constexpr Features kFilters(kFloats, kIndexTypes, Feature::kTopK, Feature::kTopP,
                                   Feature::kMinP, Feature::kTemperature, Feature::kDoubleSettings);

}  // namespace sampling

struct Sampling {
  static constexpr std::string_view kName = "sampling";

  using Feature = sampling::Feature;

  struct Args {
    static constexpr int kSettingParts = sampling::Filters::kSettingParts + 1;

    INFINI_OPS_HOST_DEVICE void ReadSettings(std::int64_t row, int part,
                                             sampling::Settings& settings) const {
      if (part < sampling::Filters::kSettingParts) {
        filters.ReadSettings(row, part, settings);
      } else {
        settings.random = stream.Block(row);
      }
    }

    sampling::Logits logits;
    std::int64_t batch;  // Positive.
    sampling::IndexOutput<1> out;
    sampling::Filters filters{};
    sampling::RandomStream stream{};
    sampling::Column indices{};  // Each output's row of logits. Checked already on the CPU.
  };
};

Features FeaturesOf(const Sampling::Args& args);

// `kFilters` in any order, and rows chosen by index.
inline constexpr Features kTopKTopPSampling(sampling::kFilters, Sampling::Feature::kJointFilter,
                                            Sampling::Feature::kClippedFilter,
                                            Sampling::Feature::kIndices,
                                            Sampling::Feature::kSeedTensors);

}  // namespace infini::ops
