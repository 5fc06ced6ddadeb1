#include "infini/ops/rotary_embedding.h"

#include <algorithm>

#include "core/define.h"
#include "infini/ops/rotary_embedding_infinilm.h"
#include "primitives/cache/rotate_heads.h"
#include "primitives/norm/normalize_rows.h"

namespace infini::ops {
namespace {

Tensor WithBatch(const Tensor& tensor, std::size_t rank) {
  return tensor.ndim() == rank ? tensor : Unsqueeze(tensor, 0);
}

template <typename Args>
Features RotationFeatures(const Args& args, DataType angles) {
  using enum RotateHeads::Feature;
  return Features(args.query.dtype(), args.positions.dtype())
      .Add(angles == DataType::kFloat64 ? Features(kDoubleAngles) : Features(angles))
      .AddIf(!args.is_neox, kInterleaved)
      .AddIf(args.inverse, kInverse);
}

void CheckNormWeight(std::string_view name, const std::optional<Tensor>& weight,
                     std::int64_t head_size) {
  if (!weight) return;
  RequireAnyFloat(name, *weight);
  Require(weight->ndim() == 1 && Dim(*weight, 0) == head_size, name, " must have shape [",
          head_size, "] to match head_size, got ", weight->shape());
}

void CheckPositions(const RotaryEmbedding::Args& args) {
  const Tensor& positions = args.positions;
  RequireIndices("positions", positions);
  if (args.mrope_section.empty()) {
    return Require(positions.ndim() == 1 || positions.ndim() == 2,
                   "positions must be [T] or [B, S], got ", positions.shape());
  }
  Require(positions.ndim() == 2 && Dim(positions, 0) == RotateHeads::Axes::kCount,
          "positions must be [3, T] with mrope_section, got ", positions.shape());
}

void CheckSections(Span<Scalar> sections, std::int64_t pairs) {
  if (sections.empty()) return;
  Require(sections.size() == RotateHeads::Axes::kCount,
          "mrope_section must have 3 sizes or none, got ", sections.size());
  const std::int64_t first = sections[0].integer, second = sections[1].integer,
                     third = sections[2].integer;
  Require(first >= 0 && second >= 0 && third >= 0 && second <= pairs - first &&
              third == pairs - first - second,
          "mrope_section must divide the ", pairs, " pairs of cos_sin_cache, got [", first, ", ",
          second, ", ", third, "]");
}

}  // namespace

Features FeaturesOf(const RotateHeads::Args& args) {
  return RotationFeatures(args, args.cos.dtype())
      .AddIf(args.norms.has_value(), RotateHeads::Feature::kNorms)
      .AddIf(args.axes.has_value(), RotateHeads::Feature::kAxes);
}

Features FeaturesOf(const RotaryEmbedding::Args& args) {
  return RotationFeatures(args, args.cos_sin_cache.dtype())
      .AddIf(args.q_weight || args.k_weight, RotateHeads::Feature::kNorms)
      .AddIf(!args.mrope_section.empty(), RotateHeads::Feature::kAxes);
}

Tensor TokensOf(const Tensor& positions, Span<Scalar> mrope_section) {
  return mrope_section.empty() ? positions : Select(positions, 0, 0);
}

void NormalizeHeads(const Context& context, const RotateHeads::Norms& norms) {
  const auto normalize = [&](const Tensor& heads, const std::optional<Tensor>& weight) {
    if (!weight) return;
    Run<NormalizeRows>(context,
                       {heads, nullptr, &*weight, norms.eps, heads, nullptr, norms.weight_bias});
  };
  normalize(norms.query, norms.query_weight);
  normalize(norms.key, norms.key_weight);
}

std::int64_t RequireHeads(std::string_view name, const Tensor& tensor, const Tensor& positions,
                          std::int64_t head_size) {
  const Tensor::Shape& tokens = positions.shape();
  const bool is_split = tensor.ndim() == tokens.size() + 2 && Dim(tensor, -1) == head_size;
  const bool is_flat = tensor.ndim() == tokens.size() + 1 && Dim(tensor, -1) % head_size == 0;
  Require((is_split || is_flat) && std::equal(tokens.begin(), tokens.end(), tensor.shape().begin()),
          name, " must continue the shape of positions ", tokens, " with [heads * ", head_size,
          "] or [heads, ", head_size, "], got ", tensor.shape());
  return is_split ? Dim(tensor, -2) : Dim(tensor, -1) / head_size;
}

Tensor SplitHeads(const Tensor& tensor, const Tensor& positions, std::int64_t head_size) {
  if (tensor.ndim() == positions.ndim() + 2) return tensor;
  return Unflatten(tensor, -1, Dim(tensor, -1) / head_size, head_size);
}

RotateHeads::Args RotationOf(const RotaryEmbedding::Args& args) {
  const std::int64_t pairs = Dim(args.cos_sin_cache, 1) / 2;
  const Tensor tokens = TokensOf(args.positions, args.mrope_section);
  const auto heads_of = [&](const Tensor& tensor) {
    return WithBatch(SplitHeads(tensor, tokens, args.head_size), 4);
  };
  const Tensor query_heads = heads_of(args.query);
  const Tensor key_heads = args.key ? heads_of(*args.key) : Narrow(query_heads, 2, 0, 0);
  const Tensor query = Narrow(query_heads, 3, args.rope_dim_offset, 2 * pairs);
  const Tensor key = Narrow(key_heads, 3, args.rope_dim_offset, 2 * pairs);
  RotateHeads::Args rotation{.positions_name = "positions",
                             .positions = WithBatch(args.positions, 2),
                             .query = query,
                             .query_out = query,
                             .key = key,
                             .key_out = key,
                             .cos = Narrow(args.cos_sin_cache, 1, 0, pairs),
                             .sin = Narrow(args.cos_sin_cache, 1, pairs, pairs),
                             .is_neox = args.is_neox,
                             .inverse = args.inverse};
  if (args.q_weight || args.k_weight) {
    rotation.norms = RotateHeads::Norms{.query = query_heads,
                                        .key = key_heads,
                                        .query_weight = args.q_weight,
                                        .key_weight = args.k_weight,
                                        .eps = static_cast<float>(args.eps),
                                        .weight_bias = static_cast<float>(args.weight_bias)};
  }
  if (const Span<Scalar> sizes = args.mrope_section; !sizes.empty()) {
    rotation.axes = RotateHeads::Axes{{sizes[0].integer, sizes[1].integer, sizes[2].integer},
                                      args.mrope_interleaved};
  }
  return rotation;
}

void RotaryEmbedding::Check(const Args& args) {
  CheckPositions(args);
  const Tensor tokens = TokensOf(args.positions, args.mrope_section);
  Require(args.head_size > 0, "head_size must be positive, got ", args.head_size);
  RequireFloat("query", args.query);
  RequireHeads("query", args.query, tokens, args.head_size);
  if (args.key) {
    RequireSameDataType("key", *args.key, "query", args.query);
    RequireHeads("key", *args.key, tokens, args.head_size);
  }
  Require(args.key || !args.k_weight, "k_weight must be None when key is");
  CheckNormWeight("q_weight", args.q_weight, args.head_size);
  CheckNormWeight("k_weight", args.k_weight, args.head_size);
  RequireAnyFloat("cos_sin_cache", args.cos_sin_cache);
  RequireRank("cos_sin_cache", args.cos_sin_cache, 2);
  const std::int64_t width = Dim(args.cos_sin_cache, 1);
  Require(width % 2 == 0 && width <= args.head_size,
          "cos_sin_cache must have an even width of at most head_size ", args.head_size, ", got ",
          args.cos_sin_cache.shape());
  Require(args.rope_dim_offset >= 0 && args.rope_dim_offset <= args.head_size - width,
          "rope_dim_offset must be in [0, ", args.head_size - width, "] to fit cos_sin_cache ",
          args.cos_sin_cache.shape(), " into head_size ", args.head_size, ", got ",
          args.rope_dim_offset);
  CheckSections(args.mrope_section, width / 2);
}

void RotaryEmbedding::Lower(const Context& context, const Args& args) {
  Run<RotateHeads>(context, RotationOf(args));
}

INFINI_OPS_DEFINE(RotaryEmbedding, RotateHeads);

void RotaryEmbeddingInfinilm::Forward(const Context& context, const Arguments& arguments) {
  const Tensor input = arguments["input"];
  const Tensor pos_ids = arguments["pos_ids"];
  const Tensor sin_table = arguments["sin_table"];
  const Tensor cos_table = arguments["cos_table"];
  const bool is_interleaved = arguments["is_neox"];
  const Tensor out = arguments["out"];

  RequireFloat("input", input);
  Require((input.ndim() == 3 || input.ndim() == 4) && input.size(-1) % 2 == 0,
          "input must be [S, H, D] or [B, S, H, D] with an even D, got ", input.shape());
  RequireAlike("out", out, "input", input);
  const Tensor heads = WithBatch(input, 4);
  const Tensor::Shape tokens{heads.size(0), heads.size(1)};
  RequireIndices("pos_ids", pos_ids);
  RequireShape("pos_ids", pos_ids, pos_ids.ndim() == 2 ? tokens : Tensor::Shape{tokens[1]}, "input",
               input);
  RequireAnyFloat("sin_table", sin_table);
  RequireRank("sin_table", sin_table, 2);
  RequireShape("sin_table", sin_table, {sin_table.size(0), input.size(-1) / 2}, "input", input);
  RequireAlike("cos_table", cos_table, "sin_table", sin_table);

  const Tensor no_key = Narrow(heads, 2, 0, 0);
  Run<RotateHeads>(
      context, {"pos_ids", BroadcastTo(pos_ids, tokens).value(), heads, WithBatch(out, 4), no_key,
                no_key, cos_table, sin_table, !is_interleaved, false});
}

INFINI_OPS_DEFINE(RotaryEmbeddingInfinilm, RotateHeads);

}  // namespace infini::ops
