#pragma once

// The primitive that every sampler lowers to, and the arithmetic that all its kernels share.
//
// Tokens are ordered by descending logit, the lower id first on ties. Each has an integer mass, its
// probability over the best token's, times 2^31. Integer sums do not depend on their order, so a
// kernel may split a row as it likes. Top-k, top-p and the draw all ask one question, which needs
// no sort: at which token does a running total, of tokens or of mass, reach a goal?

#include <cfloat>
#include <cstdint>
#include <string_view>

#include "core/float_formats.h"
#include "primitives/indices.h"
#include "primitives/order_key.h"
#include "primitives/sampling/fraction.h"
#include "primitives/sampling/philox.h"

namespace infini::ops {
namespace sampling {

inline constexpr std::int64_t kMaxVocabulary = std::int64_t{1} << 30;

// Tokens first fall into bins by their depth, the distance below the best logit, which spreads a
// real vocabulary far more evenly than the bits of a float do. Past the last bin, mass rounds to 0.
inline constexpr int kBinsPerOctave = 64;
inline constexpr int kBins = 32 * kBinsPerOctave;
inline constexpr float kBestMass = 0x1p31F;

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

  // Turns a distance between logits into bins.
  INFINI_OPS_HOST_DEVICE float DepthScale() const {
    const float scale = kLog2E * kBinsPerOctave / (temperature * Sign());
    return scale < FLT_MAX ? scale : FLT_MAX;
  }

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
  float temperature;
  Filter filter;
  Fraction given_draw;  // `kClipped` takes it in place of `random`.
  PhiloxBlock random;
};

inline constexpr Settings kUnfiltered{0, {UINT64_MAX}, 1, Filter::kTopKFirst, {0}, {}};

// An optional tensor with a value for each output. One value for all has stride 0.
struct Column {
  INFINI_OPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  INFINI_OPS_HOST_DEVICE std::int64_t Integer(std::int64_t row) const {
    return LoadIndex(data, dtype, row * stride);
  }

  INFINI_OPS_HOST_DEVICE float Real(std::int64_t row) const {
    if (dtype != DataType::kFloat64) return LoadFloat(data, dtype, row * stride);
    return static_cast<float>(static_cast<const double*>(data)[row * stride]);
  }

  // A uint64 column holds `Fraction`s already.
  INFINI_OPS_HOST_DEVICE Fraction Part(std::int64_t row) const {
    if (dtype == DataType::kUInt64) return static_cast<const Fraction*>(data)[row * stride];
    if (dtype != DataType::kFloat64) return Fraction::Of(Real(row));
    return Fraction::Of(static_cast<const double*>(data)[row * stride]);
  }

  const void* data = nullptr;
  std::int64_t stride = 0;
  DataType dtype = DataType::kInt32;
  bool on_host = false;
};

}  // namespace sampling

struct Sampling {
  static constexpr std::string_view kName = "sampling";

  enum class Feature {
    kTopK,
    kTopP,
    kTemperature,
    kJointFilter,
    kClippedFilter,
    kIndices,
    kSeedTensors,
    kDoubleSettings,  // A column of fp64, where the dtype itself stands for fp64 logits.
  };

  struct Args {
    // A row's settings come in parts, so that a GPU can wait for their loads side by side.
    static constexpr int kSettingParts = 4;

    INFINI_OPS_HOST_DEVICE void ReadSettings(std::int64_t row, int part,
                                             sampling::Settings& settings) const {
      if (part == 0) {
        settings.k = k ? k.Integer(row) : common.k;
      } else if (part == 1) {
        settings.p = p ? p.Part(row) : common.p;
      } else if (part == 2) {
        settings.temperature = temperature ? temperature.Real(row) : common.temperature;
        settings.filter = common.filter;
        settings.given_draw = common.given_draw;
      } else {
        const std::uint64_t key = seed ? seed.Integer(row) : common_seed;
        const std::uint64_t step = offset ? offset.Integer(row) : common_offset;
        settings.random = Philox(key, {step, seed_per_row ? 0 : static_cast<std::uint64_t>(row)});
      }
    }

    INFINI_OPS_HOST_DEVICE void Store(std::int64_t row, std::uint32_t id) const {
      if (out_dtype == DataType::kInt64) {
        static_cast<std::int64_t*>(out)[row * out_stride] = id;
      } else {
        static_cast<std::uint32_t*>(out)[row * out_stride] = id;
      }
    }

    const void* logits;  // `[logit_rows, vocabulary]`, of any float dtype.
    DataType dtype;
    std::int64_t logit_rows;
    std::int64_t vocabulary;
    std::int64_t row_stride;
    std::int64_t token_stride;

    void* out;  // `[batch]`, not empty.
    DataType out_dtype;
    std::int64_t batch;
    std::int64_t out_stride;

    sampling::Settings common = sampling::kUnfiltered;  // For whatever has no column.
    std::uint64_t common_seed = 0;
    std::uint64_t common_offset = 0;
    sampling::Column k{}, p{}, temperature{}, seed{}, offset{};
    sampling::Column indices{};  // Each output's row of logits. Checked already on the CPU.
    bool seed_per_row = false;
  };
};

Features FeaturesOf(const Sampling::Args& args);

// For logits of fp16, bf16 or fp32: what `Settings` describes, and rows chosen by index.
inline constexpr Features kTopKTopPSampling(
    kFloats, kIndexTypes, Sampling::Feature::kTopK, Sampling::Feature::kTopP,
    Sampling::Feature::kTemperature, Sampling::Feature::kJointFilter,
    Sampling::Feature::kClippedFilter, Sampling::Feature::kIndices, Sampling::Feature::kSeedTensors,
    Sampling::Feature::kDoubleSettings);

}  // namespace infini::ops
