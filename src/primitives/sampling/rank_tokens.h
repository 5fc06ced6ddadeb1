#pragma once

// The primitive behind `top_logprobs`: the first tokens in the order of `sampling.h`, and the rank
// of a given one.

#include <cmath>
#include <cstdint>
#include <string_view>

#include "primitives/sampling/sampling.h"

namespace infini::ops {

struct RankTokens {
  static constexpr std::string_view kName = "rank_tokens";
  static constexpr int kMostTokens = 1024;

  enum class Feature { kTokenIds };

  // What turns a row's logits into log-probabilities. The parts stay apart, since their sum would
  // round away the smaller.
  struct Normalizer {
    INFINI_OPS_HOST_DEVICE float operator()(float logit) const { return (logit - best) - log_sum; }

    float best;
    float log_sum;  // Of `exp(logit - best)`. NaN if the row has no softmax.
  };

  struct Args {
    INFINI_OPS_HOST_DEVICE void StoreTop(std::int64_t row, int place, std::int64_t id,
                                         float logprob) const {
      *values.At(row, place) = logprob;
      indices.Store(id, row, place);
    }

    INFINI_OPS_HOST_DEVICE void StoreChosen(std::int64_t row, float logprob, int rank) const {
      if (token_logprobs.data != nullptr) *token_logprobs.At(row) = logprob;
      if (ranks.view.data != nullptr) ranks.Store(rank, row);
    }

    sampling::Logits logits;  // Not empty.
    int count;                // Of the tokens that a row lists, up to `kMostTokens`.
    RankedView<float, 2> values;
    sampling::IndexOutput<2> indices;
    sampling::Column token_ids;
    RankedView<float, 1> token_logprobs{};  // Null if it is not wanted, as is `ranks`.
    sampling::IndexOutput<1> ranks{};
  };
};

inline Features FeaturesOf(const RankTokens::Args& args) {
  return Features(args.logits.dtype, args.indices.dtype)
      .AddIf(static_cast<bool>(args.token_ids),
             Features(RankTokens::Feature::kTokenIds, args.token_ids.dtype, args.ranks.dtype));
}

// For logits of fp16, bf16 or fp32.
inline constexpr Features kRanking(kFloats, kIndexTypes, RankTokens::Feature::kTokenIds);

}  // namespace infini::ops
