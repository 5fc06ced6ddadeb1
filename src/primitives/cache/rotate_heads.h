#pragma once

#include <string_view>

#include "infini/ops/rotary_embedding.h"
#include "primitives/indices.h"

namespace infini::ops {

// The primitive behind every rotary embedding. Heads are already cut down to the `R` elements that
// turn, and each output is exactly its input or apart from it.
struct RotateHeads {
  static constexpr std::string_view kName = "rotate_heads";

  enum class Feature { kInterleaved, kInverse, kDoubleAngles };

  struct Args {
    const char* positions_name;  // For errors; a string literal.
    Tensor positions;            // [B, S]
    Tensor query, query_out;     // [B, S, H, R]
    Tensor key, key_out;         // [B, S, G, R], where G may be 0.
    Tensor cos, sin;             // [max_position, R / 2], of one dtype.
    bool is_neox;
    bool inverse;
  };
};

Features FeaturesOf(const RotateHeads::Args& args);
Features FeaturesOf(const RotaryEmbedding::Args& args);

// Pairs of either style, turned either way, by angles of any float dtype.
inline constexpr Features kPlainRotations(kFloats, kIndexTypes, RotateHeads::Feature::kInterleaved,
                                          RotateHeads::Feature::kInverse,
                                          RotateHeads::Feature::kDoubleAngles);

// `args` must have passed their check.
RotateHeads::Args RotationOf(const RotaryEmbedding::Args& args);

// Checks a query, key or value that continues the shape of `positions`, and gives its head count.
std::int64_t RequireHeads(std::string_view name, const Tensor& tensor, const Tensor& positions,
                          std::int64_t head_size);

// A tensor that passed that check, as `[..., heads, head_size]`.
Tensor SplitHeads(const Tensor& tensor, const Tensor& positions, std::int64_t head_size);

}  // namespace infini::ops
