#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/float_formats.h"
#include "infini/ops/rotary_embedding.h"
#include "primitives/indices.h"

namespace infini::ops {

// The primitive behind every rotary embedding. Heads are already cut down to the `R` elements that
// turn, and each output is exactly its input or apart from it.
struct RotateHeads {
  static constexpr std::string_view kName = "rotate_heads";

  enum class Feature { kInterleaved, kInverse, kDoubleAngles, kNorms, kAxes };

  // RMS norms of the whole heads, in place and before they turn. One weight at least is given.
  struct Norms {
    Tensor query, key;                               // [B, S, H or G, D]
    std::optional<Tensor> query_weight, key_weight;  // [D]
    float eps;
    float weight_bias;
  };

  // A token has a position on each of three axes, and each pair turns by one of them.
  struct Axes {
    static constexpr int kCount = 3;

    int AxisOf(std::int64_t pair) const {
      return static_cast<int>(PairsOn(1, pair, 1) + 2 * PairsOn(2, pair, 1));
    }

    // Which of the `count` pairs from `first` on, at most 8, are on axis 1 or 2, as bits.
    INFINI_OPS_HOST_DEVICE unsigned PairsOn(int axis, std::int64_t first, int count) const {
      const auto below = [&](std::int64_t end) {
        return end <= first ? 0U : (1U << (end - first < count ? end - first : count)) - 1;
      };
      const std::int64_t size = axis == 1 ? sections[1] : sections[2];
      if (are_interleaved) {
        constexpr unsigned kEveryThird = 0b1001001001;
        return (kEveryThird << axis >> first % kCount) & below(kCount * size);
      }
      const std::int64_t start = sections[0] + (axis == 1 ? 0 : sections[1]);
      return below(start + size) & ~below(start);
    }

    std::int64_t sections[kCount];
    bool are_interleaved;
  };

  struct Args {
    const char* positions_name;  // For errors; a string literal.
    Tensor positions;            // [B, S]. With axes, B is 1 and this is [3, S].
    Tensor query, query_out;     // [B, S, H, R]
    Tensor key, key_out;         // [B, S, G, R], where G may be 0.
    Tensor cos, sin;             // [max_position, R / 2], of one dtype; with axes, of one layout.
    bool is_neox;
    bool inverse;
    std::optional<Norms> norms = std::nullopt;
    std::optional<Axes> axes = std::nullopt;
  };
};

Features FeaturesOf(const RotateHeads::Args& args);
Features FeaturesOf(const RotaryEmbedding::Args& args);

// Pairs of either style, turned either way, by angles of any float dtype, with norms and axes.
inline constexpr Features kAllRotations(kFloats, kIndexTypes, RotateHeads::Feature::kInterleaved,
                                        RotateHeads::Feature::kInverse,
                                        RotateHeads::Feature::kDoubleAngles,
                                        RotateHeads::Feature::kNorms, RotateHeads::Feature::kAxes);

// `args` must have passed their check.
RotateHeads::Args RotationOf(const RotaryEmbedding::Args& args);

// For a kernel that does not normalize as it turns.
void NormalizeHeads(const Context& context, const RotateHeads::Norms& norms);

// `positions`, or its first axis: a tensor with one element for each token.
Tensor TokensOf(const Tensor& positions, Span<Scalar> mrope_section);

// Checks a query, key or value that continues the shape of `positions`, and gives its head count.
std::int64_t RequireHeads(std::string_view name, const Tensor& tensor, const Tensor& positions,
                          std::int64_t head_size);

// A tensor that passed that check, as `[..., heads, head_size]`.
Tensor SplitHeads(const Tensor& tensor, const Tensor& positions, std::int64_t head_size);

}  // namespace infini::ops
