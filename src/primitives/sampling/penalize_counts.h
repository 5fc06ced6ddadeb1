#pragma once

// The primitive behind `apply_penalties`, and the work on one logit. Few tokens have been seen, so
// a kernel's job is to find them fast.

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "primitives/sampling/operands.h"
#include "primitives/sampling/penalize_repeats.h"

namespace infini::ops {

struct PenalizeCounts {
  static constexpr std::string_view kName = "penalize_counts";

  enum class Feature { kPromptMask, kLastTokens };

  // What a row of logits of type `T` needs.
  template <typename T>
  struct Penalties {
    using Number = std::conditional_t<std::is_same_v<T, double>, double, float>;

    Number repetition;
    Number frequency;
    Number presence;
    std::int64_t last_token;
  };

  // What is stored for one token.
  template <typename T>
  struct Token {
    T logit;
    std::int32_t count;
    bool is_in_prompt;
  };

  struct Args {
    template <typename T>
    INFINI_OPS_HOST_DEVICE Penalties<T> PenaltiesOf(std::int64_t row) const {
      using Number = typename Penalties<T>::Number;
      return {repetition ? repetition.Real<Number>(row) : 1,
              frequency ? frequency.Real<Number>(row) : 0,
              presence ? presence.Real<Number>(row) : 0,
              last_tokens ? last_tokens.Integer(row) : sampling::kNone};
    }

    INFINI_OPS_HOST_DEVICE bool IsInPrompt(std::int64_t row, std::int64_t token) const {
      return prompt_mask.data != nullptr && *prompt_mask.At(row, token) != 0;
    }

    INFINI_OPS_HOST_DEVICE bool WasSeen(std::int64_t row, std::int64_t token) const {
      return *counts.At(row, token) != 0 || IsInPrompt(row, token);
    }

    // For a token that was seen or is the last one, which it counts first.
    template <typename T>
    INFINI_OPS_HOST_DEVICE void Apply(const Penalties<T>& penalties, std::int64_t row,
                                      std::int64_t token) const {
      Apply(penalties, row, token,
            {*logits.At<T>(row, token), *counts.At(row, token), IsInPrompt(row, token)});
    }

    template <typename T>
    INFINI_OPS_HOST_DEVICE void Apply(const Penalties<T>& penalties, std::int64_t row,
                                      std::int64_t token, const Token<T>& loaded) const {
      using Number = typename Penalties<T>::Number;
      Number value;
      if constexpr (std::is_same_v<T, double>) {
        value = loaded.logit;
      } else {
        value = ToFloat(loaded.logit);
      }
      std::int32_t count = loaded.count;
      if (token == penalties.last_token && count < INT32_MAX) *counts.At(row, token) = ++count;

      if (loaded.is_in_prompt || count > 0)
        value = WithRepetitionPenalty(value, penalties.repetition);
      if (count != 0) {
        value -=
            penalties.frequency * static_cast<Number>(count) + (count > 0 ? penalties.presence : 0);
      }
      T& logit = *logits.At<T>(row, token);
      if constexpr (std::is_same_v<T, double>) {
        logit = value;
      } else {
        logit = FromFloat<T>(value);
      }
    }

    // Whether a row's counts, and its marks, lie side by side.
    INFINI_OPS_HOST_DEVICE bool HasDenseRows() const {
      return counts.strides[1] == 1 && (prompt_mask.data == nullptr || prompt_mask.strides[1] == 1);
    }

    sampling::Logits logits;                        // Not empty.
    RankedView<const std::uint8_t, 2> prompt_mask;  // Null if there is none.
    RankedView<std::int32_t, 2> counts;             // Written only with `last_tokens`.
    sampling::Column repetition, frequency, presence, last_tokens;
  };
};

inline Features FeaturesOf(const PenalizeCounts::Args& args) {
  return Features(args.logits.dtype, args.repetition.dtype, args.frequency.dtype,
                  args.presence.dtype, args.last_tokens.dtype)
      .AddIf(args.prompt_mask.data != nullptr, PenalizeCounts::Feature::kPromptMask)
      .AddIf(static_cast<bool>(args.last_tokens), PenalizeCounts::Feature::kLastTokens);
}

inline constexpr Features kCountPenalties(sampling::kAnyFloats, kIndexTypes,
                                          PenalizeCounts::Feature::kPromptMask,
                                          PenalizeCounts::Feature::kLastTokens);

}  // namespace infini::ops
