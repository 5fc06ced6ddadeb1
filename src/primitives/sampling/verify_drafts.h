#pragma once

// The primitive behind `chain_speculative_sampling`, and the arithmetic that its kernels share.
//
// The draw takes tokens by id, each with an integer mass: its weight in fixed point, rounded up so
// that only zero has none. Integer sums do not depend on their order, so every kernel, however it
// splits a row, gives the same token.

#include <cmath>
#include <cstdint>
#include <string_view>

#include "primitives/sampling/operands.h"

namespace infini::ops {

struct VerifyDrafts {
  static constexpr std::string_view kName = "verify_drafts";

  enum class Feature { kDraftProbabilities };

  // Two halves of 23 bits, which a CPU converts as int32.
  static constexpr int kMostMassBits = 46;

  // The mass of a weight of 1: a power of two, of which a row's worth fits 63 bits.
  static float UnitFor(std::int64_t vocabulary) {
    int bits = kMostMassBits;
    while (std::int64_t{1} << (63 - bits) < vocabulary) --bits;
    return static_cast<float>(std::int64_t{1} << bits);
  }

  // What the token after the kept ones is drawn from: `target`, less the draft's distribution.
  struct Weights {
    INFINI_OPS_HOST_DEVICE float Target(std::int64_t token) const {
      return target[token * target_stride];
    }

    INFINI_OPS_HOST_DEVICE float Draft(std::int64_t token) const {
      if (draft != nullptr) return draft[token * draft_stride];
      return token == certain_token ? 1.0F : 0.0F;
    }

    INFINI_OPS_HOST_DEVICE std::uint64_t MassOfWeight(float weight) const {
      return static_cast<std::uint64_t>(ceilf(fminf(fmaxf(weight, 0.0F), 1.0F) * unit));
    }

    // A draft below 0 is no probability, and must not lift a token that the target excludes.
    INFINI_OPS_HOST_DEVICE std::uint64_t MassOf(float of_target, float of_draft) const {
      return MassOfWeight(of_target - fmaxf(of_draft, 0.0F));
    }

    INFINI_OPS_HOST_DEVICE std::uint64_t MassOf(std::int64_t token) const {
      return MassOf(Target(token), Draft(token));
    }

    INFINI_OPS_HOST_DEVICE Weights TargetAlone() const {
      return {target, target_stride, nullptr, 0, sampling::kNone, unit};
    }

    const float* target;
    std::int64_t target_stride;
    const float* draft;
    std::int64_t draft_stride;
    std::int64_t certain_token;  // Without `draft`.
    float unit;
  };

  struct Args {
    INFINI_OPS_HOST_DEVICE bool IsToken(std::int64_t id) const {
      return id >= 0 && id < vocabulary;
    }

    // Whether a draft stays, given that those before it do.
    INFINI_OPS_HOST_DEVICE bool Keeps(std::int64_t row, std::int64_t place) const {
      constexpr float kBelowOne = 1 - 0x1p-24F;
      const std::int64_t id = draft_ids(row, place);
      const auto word = static_cast<std::uint32_t>(stream.Block(row, place).low);
      if (!IsToken(id)) return false;
      const float p = *target.At(row, place, id);
      const float q = draft.data != nullptr ? *draft.At(row, place, id) : 1.0F;
      return p > 0 && fminf(static_cast<float>(word) * 0x1p-32F, kBelowOne) * q < p;
    }

    // At the first place that keeps no draft.
    INFINI_OPS_HOST_DEVICE Weights WeightsAt(std::int64_t row, std::int64_t place) const {
      Weights weights{target.At(row, place), target.strides[2], nullptr, 0, sampling::kNone, unit};
      if (place == drafts || !IsToken(draft_ids(row, place))) return weights;
      weights.certain_token = draft_ids(row, place);
      weights.draft = draft.data != nullptr ? draft.At(row, place) : nullptr;
      weights.draft_stride = draft.strides[2];
      return weights;
    }

    // The running mass at which the drawn token lies, in `[1, total]`.
    INFINI_OPS_HOST_DEVICE std::uint64_t Draw(std::int64_t row, std::int64_t place,
                                              std::uint64_t total) const {
      return sampling::MultiplyHigh(stream.Block(row, place).high, total) + 1;
    }

    // One place of a row's output, if `kept` drafts are followed by `drawn`.
    INFINI_OPS_HOST_DEVICE void Store(std::int64_t row, std::int64_t place, std::int64_t kept,
                                      std::int64_t drawn) const {
      if (place == kept) {
        out.Store(drawn, row, place);
        accepted.Store(kept + 1, row);
      } else {
        out.Store(place < kept ? draft_ids(row, place) : sampling::kNone, row, place);
      }
    }

    std::int64_t batch;  // Positive, as is `vocabulary`.
    std::int64_t drafts;
    std::int64_t vocabulary;
    float unit;
    RankedView<const float, 3> draft;  // Null if each draft was certain.
    IndexView<2> draft_ids;
    RankedView<const float, 3> target;
    sampling::RandomStream stream;
    sampling::IndexOutput<2> out;
    sampling::IndexOutput<1> accepted;
  };
};

inline Features FeaturesOf(const VerifyDrafts::Args& args) {
  return Features(args.draft_ids.dtype, args.out.dtype, args.accepted.dtype)
      .AddIf(args.draft.data != nullptr, VerifyDrafts::Feature::kDraftProbabilities);
}

inline constexpr Features kVerifying(kIndexTypes, VerifyDrafts::Feature::kDraftProbabilities);

}  // namespace infini::ops
