#pragma once

// The primitives behind the mixture-of-experts operators, and the rules their kernels share.

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/check.h"
#include "core/float_formats.h"
#include "primitives/indices.h"
#include "primitives/order_key.h"

namespace infini::ops {
namespace experts {

// A word or two for each expert then fit a GPU block's shared memory.
inline constexpr std::int64_t kMaxExperts = 4096;

inline constexpr Features kIdTypes(kIndexTypes, DataType::kUInt32);

inline void RequireIds(std::string_view name, const Tensor& ids) {
  RequireDataType(name, ids, {DataType::kInt32, DataType::kUInt32, DataType::kInt64});
}

// An optional tensor `[row]` or `[row, column]` of a dtype known only at run time.
struct Table {
  Table() = default;
  explicit Table(const Tensor& tensor)
      : data(tensor.data()),
        row_stride(tensor.stride(0)),
        column_stride(tensor.ndim() > 1 ? tensor.stride(1) : 0),
        dtype(tensor.dtype()),
        present(true) {}
  explicit Table(const std::optional<Tensor>& tensor) : Table(tensor ? Table(*tensor) : Table()) {}

  INFINI_OPS_HOST_DEVICE explicit operator bool() const { return present; }

  // The dtype, and `option`, if the table is there.
  template <typename... Option>
  Features FeaturesIfPresent(Option... option) const {
    return present ? Features(dtype, option...) : Features();
  }

  INFINI_OPS_HOST_DEVICE std::int64_t Offset(std::int64_t row, std::int64_t column = 0) const {
    return row * row_stride + column * column_stride;
  }
  INFINI_OPS_HOST_DEVICE float Real(std::int64_t row, std::int64_t column = 0) const {
    return LoadFloat(data, dtype, Offset(row, column));
  }
  INFINI_OPS_HOST_DEVICE std::int64_t Integer(std::int64_t row, std::int64_t column = 0) const {
    return LoadIndex(data, dtype, Offset(row, column));
  }
  // As `Integer`, where a uint32 table holds -1 as all ones.
  INFINI_OPS_HOST_DEVICE std::int64_t Id(std::int64_t row, std::int64_t column = 0) const {
    const std::int64_t id = Integer(row, column);
    return dtype == DataType::kUInt32 && id == UINT32_MAX ? -1 : id;
  }
  INFINI_OPS_HOST_DEVICE void SetInteger(std::int64_t row, std::int64_t column,
                                         std::int64_t value) const {
    if (dtype == DataType::kInt64) {
      static_cast<std::int64_t*>(data)[Offset(row, column)] = value;
    } else {
      static_cast<std::uint32_t*>(data)[Offset(row, column)] = static_cast<std::uint32_t>(value);
    }
  }

  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  DataType dtype = DataType::kInt32;
  bool present = false;
};

enum class Scoring : std::int8_t { kAsGiven, kSigmoid, kSoftmax };

// The largest logit of a row and the sum of `exp(logit - maximum)`.
struct SoftmaxTerms {
  float maximum;
  float sum;
};

}  // namespace experts

// Chooses each token's experts.
struct ExpertRouting {
  static constexpr std::string_view kName = "expert_routing";

  enum class Feature {
    kSigmoid,
    kSoftmax,
    kRenormalize,
    kSources,
    kBias,
    kPadding,
    kFactor,
    kGroups,
    kSkipsNonFinite,
  };

  struct Args {
    INFINI_OPS_HOST_DEVICE bool IsSkipped(float logit) const {
      return skips_non_finite && !(logit - logit == 0);
    }

    INFINI_OPS_HOST_DEVICE float Score(float logit, experts::SoftmaxTerms terms) const {
      if (IsSkipped(logit)) return 0;
      if (scoring == experts::Scoring::kAsGiven) return logit;
      if (scoring == experts::Scoring::kSoftmax) return expf(logit - terms.maximum) / terms.sum;
      return logit == logit ? 1 / (1 + expf(-logit)) : 0;  // NOLINT(misc-redundant-expression)
    }

    // What a chosen expert's logit offers for `Weight`'s `best`.
    INFINI_OPS_HOST_DEVICE float Contender(float logit) const {
      return logit > -HUGE_VALF && !IsSkipped(logit) ? logit : -HUGE_VALF;
    }

    // The score of a chosen expert, where `best` is the largest chosen logit. Scores that would
    // underflow are `exp(logit)` up to a factor, which renormalizing removes: they keep their
    // ratios by counting from `best`.
    INFINI_OPS_HOST_DEVICE float Weight(float logit, experts::SoftmaxTerms terms,
                                        float best) const {
      constexpr float kUnderflows = -30;
      const float origin = scoring == experts::Scoring::kSoftmax ? terms.maximum : 0;
      if (renormalize && scoring != experts::Scoring::kAsGiven && best > -HUGE_VALF &&
          best - origin < kUnderflows) {
        return expf(Contender(logit) - best);
      }
      return Score(logit, terms);
    }

    // What experts are chosen by; never NaN or -0. Without a bias it is the logit, which orders as
    // the score does, also where scores round to the same float.
    INFINI_OPS_HOST_DEVICE float Merit(float logit, int expert, experts::SoftmaxTerms terms) const {
      const float merit = bias ? Score(logit, terms) + bias.Real(expert) : logit;
      return merit > -HUGE_VALF && !IsSkipped(logit) ? merit + 0.0F : -HUGE_VALF;
    }

    // The sum of a group's two best merits, or the merit of its only expert.
    INFINI_OPS_HOST_DEVICE float GroupMerit(const float* merits, int group) const {
      const int size = num_experts / num_groups;
      float best = -HUGE_VALF;
      float second = size == 1 ? 0 : -HUGE_VALF;
      for (int i = group * size; i < (group + 1) * size; ++i) {
        const float loser = merits[i] < best ? merits[i] : best;
        best = merits[i] > best ? merits[i] : best;
        second = loser > second ? loser : second;
      }
      return best + second > -HUGE_VALF ? best + second : -HUGE_VALF;
    }

    // `sum` is that of the token's chosen scores.
    INFINI_OPS_HOST_DEVICE void Store(std::int64_t token, int place, int expert, float score,
                                      float sum) const {
      const bool pads =
          is_padding && static_cast<const std::uint8_t*>(is_padding.data)[is_padding.Offset(token)];
      const float weight = renormalize && sum != 0 ? score / sum : score;
      static_cast<float*>(weights.data)[weights.Offset(token, place)] = weight * factor;
      ids.SetInteger(token, place, pads ? -1 : expert);
      if (sources) sources.SetInteger(token, place, place * num_tokens + token);
    }

    experts::Table logits;   // `[num_tokens, num_experts]`
    experts::Table weights;  // `[num_tokens, top_k]`, as are `ids` and `sources`. Not empty.
    experts::Table ids;
    std::int64_t num_tokens;
    int num_experts;
    int top_k;
    experts::Scoring scoring;
    bool renormalize;
    experts::Table sources{};
    experts::Table bias{};
    experts::Table is_padding{};
    float factor = 1;
    int num_groups = 1;
    int kept_groups = 1;
    bool skips_non_finite = false;
  };
};

Features FeaturesOf(const ExpertRouting::Args& args);

// What the members of `ExpertRouting::Args` do for a kernel that leaves the arithmetic to them.
inline constexpr Features kRoutingRules(
    kFloats, experts::kIdTypes, ExpertRouting::Feature::kSigmoid, ExpertRouting::Feature::kSoftmax,
    ExpertRouting::Feature::kRenormalize, ExpertRouting::Feature::kSources,
    ExpertRouting::Feature::kBias, ExpertRouting::Feature::kPadding,
    ExpertRouting::Feature::kFactor, ExpertRouting::Feature::kSkipsNonFinite);

// `output[t] = sum(input[t, k])` over the `k` whose expert is present.
struct ExpertSum {
  static constexpr std::string_view kName = "expert_sum";

  enum class Feature { kIds, kExpertMap, kWeightedRows };

  struct Args {
    // Whether `id`, which is below `map_size`, counts.
    INFINI_OPS_HOST_DEVICE bool IsPresent(std::int64_t id) const {
      return id >= 0 && (!expert_map || expert_map.Id(id) >= 0);
    }

    const void* input;
    void* output;
    DataType dtype;
    std::int64_t num_tokens;
    std::int64_t top_k;
    std::int64_t width;
    std::int64_t input_strides[3];
    std::int64_t output_strides[2];
    experts::Table ids{};  // Checked already on the CPU.
    experts::Table expert_map{};
    std::int64_t map_size = INT64_MAX;
    // Both `[num_tokens, top_k]`, in place of the ids. A term is then its fp32 weight times
    // `input[t, rows[t, k]]`, and does not count if that row is negative.
    experts::Table weights{};
    const int* rows = nullptr;
    bool are_rows_settled = false;  // A GPU kernel may read both before its wait.
  };
};

inline Features FeaturesOf(const ExpertSum::Args& args) {
  return Features(args.dtype, args.ids.FeaturesIfPresent(ExpertSum::Feature::kIds),
                  args.expert_map.FeaturesIfPresent(ExpertSum::Feature::kExpertMap))
      .AddIf(args.weights.present, ExpertSum::Feature::kWeightedRows);
}

// A stable counting sort of positions by expert, with each expert's run padded to whole blocks.
struct ExpertAlignment {
  static constexpr std::string_view kName = "expert_alignment";

  enum class Feature { kExpertMap, kBlockMap };

  struct Args {
    INFINI_OPS_HOST_DEVICE std::int64_t IdAt(int position) const {
      return ids.Id(position / top_k, position % top_k);
    }

    experts::Table ids;         // `[size / top_k, top_k]`. Checked already on the CPU.
    experts::Table expert_map;  // `[num_experts]`
    experts::Table block_map;   // The same, but applied to `block_experts` after the sort.
    experts::Table sorted;      // `[sorted_size]`, long enough for any ids.
    experts::Table block_experts;
    experts::Table padded_size;
    int size;
    int top_k;
    int num_experts;
    int block_size;
    std::int64_t sorted_size;
    std::int64_t num_blocks;
  };
};

inline Features FeaturesOf(const ExpertAlignment::Args& args) {
  return Features(args.ids.dtype, args.sorted.dtype, args.block_experts.dtype,
                  args.padded_size.dtype,
                  args.expert_map.FeaturesIfPresent(ExpertAlignment::Feature::kExpertMap),
                  args.block_map.FeaturesIfPresent(ExpertAlignment::Feature::kBlockMap));
}

}  // namespace infini::ops
