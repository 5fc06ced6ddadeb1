#pragma once

// The primitive behind `apply_token_bitmask`. A kernel only ever stores -inf, and reads no logit.
// So masks that name one row do not undo each other.

#include <cmath>
#include <cstdint>
#include <string_view>

#include "primitives/sampling/operands.h"

namespace infini::ops {

struct ForbidTokens {
  static constexpr std::string_view kName = "forbid_tokens";
  static constexpr int kWordBits = 32;

  enum class Feature { kIndices };

  struct Args {
    INFINI_OPS_HOST_DEVICE std::int64_t RowOf(std::int64_t mask) const {
      return indices ? indices.Integer(mask) : mask;
    }

    // A bit for each forbidden token of a word, which must hold at least one token.
    INFINI_OPS_HOST_DEVICE std::uint32_t Forbidden(std::int64_t mask, std::int64_t word) const {
      const std::uint32_t allowed = word < words ? *bitmask.At(mask, word) : 0;
      const std::int64_t tokens = logits.vocabulary - word * kWordBits;
      return ~allowed & (tokens < kWordBits ? (1U << tokens) - 1 : ~0U);
    }

    sampling::Logits logits;  // Not empty.
    RankedView<const std::uint32_t, 2> bitmask;
    std::int64_t masks;
    std::int64_t words;
    sampling::Column indices;
  };
};

inline Features FeaturesOf(const ForbidTokens::Args& args) {
  return Features(args.logits.dtype)
      .AddIf(static_cast<bool>(args.indices),
             Features(ForbidTokens::Feature::kIndices, args.indices.dtype));
}

}  // namespace infini::ops
