#include "infini/ops/rotary_embedding.h"

#include <algorithm>

#include "core/define.h"
#include "infini/ops/rotary_embedding_infinilm.h"
#include "primitives/cache/rotate_heads.h"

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

}  // namespace

Features FeaturesOf(const RotateHeads::Args& args) {
  return RotationFeatures(args, args.cos.dtype());
}

Features FeaturesOf(const RotaryEmbedding::Args& args) {
  return RotationFeatures(args, args.cos_sin_cache.dtype());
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
  const auto turning_part = [&](const Tensor& tensor) {
    const Tensor heads = WithBatch(SplitHeads(tensor, args.positions, args.head_size), 4);
    return Narrow(heads, 3, args.rope_dim_offset, 2 * pairs);
  };
  const Tensor query = turning_part(args.query);
  const Tensor key = args.key ? turning_part(*args.key) : Narrow(query, 2, 0, 0);
  return {"positions",
          WithBatch(args.positions, 2),
          query,
          query,
          key,
          key,
          Narrow(args.cos_sin_cache, 1, 0, pairs),
          Narrow(args.cos_sin_cache, 1, pairs, pairs),
          args.is_neox,
          args.inverse};
}

void RotaryEmbedding::Check(const Args& args) {
  RequireIndices("positions", args.positions);
  Require(args.positions.ndim() == 1 || args.positions.ndim() == 2,
          "positions must be [T] or [B, S], got ", args.positions.shape());
  Require(args.head_size > 0, "head_size must be positive, got ", args.head_size);
  RequireFloat("query", args.query);
  RequireHeads("query", args.query, args.positions, args.head_size);
  if (args.key) {
    RequireSameDataType("key", *args.key, "query", args.query);
    RequireHeads("key", *args.key, args.positions, args.head_size);
  }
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
