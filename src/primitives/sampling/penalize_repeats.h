#pragma once

// The primitive behind `apply_repetition_penalties`, and the work on one logit.

#include <cstdint>
#include <string_view>

#include "core/ranked_view.h"
#include "primitives/indices.h"

namespace infini::ops {

// A penalty above 1 lowers a logit of either sign.
template <typename Number>
INFINI_OPS_HOST_DEVICE Number WithRepetitionPenalty(Number logit, Number penalty) {
  return logit > 0 ? logit / penalty : logit * penalty;
}

struct PenalizeRepeats {
  static constexpr std::string_view kName = "penalize_repeats";

  enum class Feature { kLastTokens };

  struct Args {
    // Sets the token in `output_mask` if it `is_last`, and penalizes it if either mask has it.
    template <typename T>
    INFINI_OPS_HOST_DEVICE void Apply(std::int64_t row, std::int64_t token, bool is_last) const {
      if (is_last) {
        *output_mask.At(row, token) = 1;
      } else if ((*prompt_mask.At(row, token) | *output_mask.At(row, token)) == 0) {
        return;
      }
      T& logit = static_cast<T*>(logits.data)[logits.Offset(row, token)];
      const float penalty = LoadFloat(penalties.data, penalty_dtype, penalties.Offset(row));
      logit = FromFloat<T>(WithRepetitionPenalty(ToFloat(logit), penalty));
    }

    std::int64_t batch;  // Positive, as is `vocabulary`.
    std::int64_t vocabulary;
    DataType dtype;
    DataType penalty_dtype;
    RankedView<void, 2> logits;
    RankedView<const std::uint8_t, 2> prompt_mask;
    RankedView<std::uint8_t, 2> output_mask;  // Written only with `last_tokens`.
    RankedView<const void, 1> penalties;
    bool has_last_tokens;
    IndexView<1> last_tokens;
  };
};

inline Features FeaturesOf(const PenalizeRepeats::Args& args) {
  return Features(args.dtype, args.penalty_dtype)
      .AddIf(args.has_last_tokens,
             Features(PenalizeRepeats::Feature::kLastTokens, args.last_tokens.dtype));
}

}  // namespace infini::ops
