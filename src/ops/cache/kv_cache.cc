#include "core/define.h"
#include "core/schema.h"
#include "infini/ops/kv_caching_infinilm.h"
#include "infini/ops/paged_caching_infinilm.h"
#include "infini/ops/reshape_and_cache.h"
#include "infini/ops/reshape_and_cache_flash.h"
#include "infini/ops/rotary_embedding_and_cache.h"
#include "ops/cache/cache_checks.h"
#include "primitives/cache/write_cache.h"

namespace infini::ops {
namespace {

void CheckTokens(const char* key_name, const Tensor& key, std::string_view value_name,
                 const Tensor& value, const Tensor& slot_mapping) {
  RequireFloat(key_name, key);
  RequireRank(key_name, key, 3);
  RequireAlike(value_name, value, key_name, key);
  RequireSlotMapping(slot_mapping, {key_name, key});
}

// `scaled_heads` is how many elements a scale may have instead of one.
template <typename Args>
void CheckFormat(const Args& args, Tensor::Size scaled_heads) {
  const std::optional<DataType> format = Float8Format(args.kv_cache_dtype);
  if (!format) {
    RequireSameDataType("key_cache", args.key_cache, "key", args.key);
    return RequireSameDataType("value_cache", args.value_cache, "key", args.key);
  }
  RequireDataType("key_cache", args.key_cache, {DataType::kUInt8, *format});
  RequireDataType("value_cache", args.value_cache, {DataType::kUInt8, *format});
  RequireCacheScale("k_scale", args.k_scale, scaled_heads);
  RequireCacheScale("v_scale", args.v_scale, scaled_heads);
}

// `[N, P, G, D]` as the primitive takes it.
Tensor InOneChunk(const Tensor& cache) { return Unsqueeze(cache, 3); }

WriteCache::Side SideOf(const Tensor& tokens, const Tensor& slots, const Tensor& cache) {
  return {Unsqueeze(Narrow(tokens, 0, 0, Dim(slots, 0)), 1), cache, std::nullopt};
}

template <typename Args>
WriteCache::Args SlotWrite(const Args& args, const Tensor& key_cache, const Tensor& value_cache) {
  const std::optional<DataType> format = Float8Format(args.kv_cache_dtype);
  WriteCache::Args write{WriteCache::Addressing::kSlots,
                         "slot_mapping",
                         args.slot_mapping,
                         SideOf(args.key, args.slot_mapping, key_cache),
                         SideOf(args.value, args.slot_mapping, value_cache),
                         format.value_or(args.key.dtype())};
  if (format) {
    write.key.scale = ScalePerHead(*args.k_scale, args.key.size(1));
    write.value.scale = ScalePerHead(*args.v_scale, args.key.size(1));
  }
  return write;
}

WriteCache::Args FlashWrite(const ReshapeAndCacheFlash::Args& args) {
  return SlotWrite(args, InOneChunk(args.key_cache), InOneChunk(args.value_cache));
}

RotaryEmbedding::Args FirstStep(const RotaryEmbeddingAndCache::Args& args) {
  return {.positions = args.positions,
          .query = args.query,
          .key = args.key,
          .head_size = args.head_size,
          .cos_sin_cache = args.cos_sin_cache,
          .is_neox = args.is_neox,
          .rope_dim_offset = 0,
          .inverse = false,
          .q_weight = args.q_weight,
          .k_weight = args.k_weight,
          .eps = args.eps,
          .weight_bias = args.weight_bias,
          .mrope_section = args.mrope_section,
          .mrope_interleaved = args.mrope_interleaved};
}

ReshapeAndCacheFlash::Args SecondStep(const RotaryEmbeddingAndCache::Args& args) {
  const Tensor tokens = TokensOf(args.positions, args.mrope_section);
  return {SplitHeads(args.key, tokens, args.head_size),
          SplitHeads(args.value, tokens, args.head_size),
          args.slot_mapping,
          args.k_scale,
          args.v_scale,
          args.kv_cache_dtype,
          args.key_cache,
          args.value_cache};
}

// InfiniLM's caches are `[N, G, P, D]`.
void CheckHeadMajorCaches(const Tensor& k, const Tensor& k_cache, const Tensor& v_cache) {
  RequireRank("k_cache", k_cache, 4);
  RequireShape("k_cache", k_cache, {k_cache.size(0), k.size(1), k_cache.size(2), k.size(-1)}, "k",
               k);
  RequireSameDataType("k_cache", k_cache, "k", k);
  RequireAlike("v_cache", v_cache, "k_cache", k_cache);
}

template <typename Args>
Features SlotWriteFeatures(const Args& args) {
  Features features(args.key.dtype(), args.slot_mapping.dtype());
  const std::optional<DataType> format = Float8Format(args.kv_cache_dtype);
  return format ? features.Add(*format).Add(WriteCache::Feature::kScales) : features;
}

}  // namespace

Features FeaturesOf(const WriteCache::Args& args) {
  Features features(args.key.source.dtype(), args.format, args.indices.dtype());
  switch (args.addressing) {
    case WriteCache::Addressing::kSlots:
      break;
    case WriteCache::Addressing::kAppend:
      features.Add(WriteCache::Feature::kAppend);
      break;
  }
  return features.AddIf(args.quantizes(), WriteCache::Feature::kScales);
}

Features FeaturesOf(const ReshapeAndCache::Args& args) { return SlotWriteFeatures(args); }

Features FeaturesOf(const ReshapeAndCacheFlash::Args& args) { return SlotWriteFeatures(args); }

Features FeaturesOf(const RotaryEmbeddingAndCache::Args& args) {
  return SlotWriteFeatures(args).Add(FeaturesOf(FirstStep(args)));
}

void WriteCache::Args::RequireIndicesInRange() const {
  const IndexView<1> index_of(indices);
  const std::int64_t limit = IndexLimit();
  for (std::int64_t entry = 0; entry < Dim(indices, 0); ++entry) {
    const std::int64_t index = index_of(entry);
    if (addressing == Addressing::kSlots && index == kPaddingSlot) continue;
    RequireIndex(indices_name, index, limit);
  }
}

// In vLLM's order, the caches stand where the first overload has the slots and a scale.
bool ReshapeAndCacheFlash::IsDoubtful(const Arguments& arguments) {
  if (!arguments.schema().overload_name.empty()) return false;
  const Value &third = arguments.at(2), &fourth = arguments.at(3);
  return third.tensor().ndim() == 4 && !fourth.is_none() && fourth.tensor().ndim() == 4;
}

void ReshapeAndCacheFlash::Check(const Args& args) {
  CheckTokens("key", args.key, "value", args.value, args.slot_mapping);
  RequireRank("key_cache", args.key_cache, 4);
  const Tensor::Shape shape{args.key_cache.size(0), args.key_cache.size(1), args.key.size(1),
                            args.key.size(2)};
  RequireShape("key_cache", args.key_cache, shape, "key", args.key);
  RequireShape("value_cache", args.value_cache, shape, "key_cache", args.key_cache);
  CheckFormat(args, args.key.size(1));
}

void ReshapeAndCacheFlash::Lower(const Context& context, const Args& args) {
  Run<WriteCache>(context, FlashWrite(args));
}

INFINI_OPS_DEFINE(ReshapeAndCacheFlash, WriteCache);

void ReshapeAndCache::Check(const Args& args) {
  CheckTokens("key", args.key, "value", args.value, args.slot_mapping);
  RequireRank("key_cache", args.key_cache, 5);
  const Tensor::Size pages = args.key_cache.size(0), page_size = args.key_cache.size(3);
  const Tensor::Size heads = args.key.size(1), head_size = args.key.size(2);
  const Tensor::Size chunk = args.key_cache.size(4);
  Require(chunk > 0 && head_size % chunk == 0, "key_cache must end in a divisor of the head size ",
          head_size, ", got ", args.key_cache.shape());
  RequireShape("key_cache", args.key_cache, {pages, heads, head_size / chunk, page_size, chunk},
               "key", args.key);
  RequireShape("value_cache", args.value_cache, {pages, heads, head_size, page_size}, "key_cache",
               args.key_cache);
  CheckFormat(args, 1);
}

WriteCache::Args CacheWriteOf(const ReshapeAndCache::Args& args) {
  const auto page_major = [](const Tensor& cache) {
    return Transpose(Transpose(cache, 2, 3), 1, 2);
  };
  return SlotWrite(args, page_major(args.key_cache), InOneChunk(page_major(args.value_cache)));
}

void ReshapeAndCache::Lower(const Context& context, const Args& args) {
  Run<WriteCache>(context, CacheWriteOf(args));
}

INFINI_OPS_DEFINE(ReshapeAndCache, WriteCache);

RotateHeads::Args RotationOf(const RotaryEmbeddingAndCache::Args& args) {
  return RotationOf(FirstStep(args));
}

WriteCache::Args CacheWriteOf(const RotaryEmbeddingAndCache::Args& args) {
  return FlashWrite(SecondStep(args));
}

void RotaryEmbeddingAndCache::Check(const Args& args) {
  if (args.mrope_section.empty()) RequireRank("positions", args.positions, 1);
  RotaryEmbedding::Check(FirstStep(args));
  RequireHeads("value", args.value, TokensOf(args.positions, args.mrope_section), args.head_size);
  Require(!Float8Format(args.kv_cache_dtype) || (args.k_scale && args.v_scale),
          "k_scale and v_scale must be given when kv_cache_dtype is '", args.kv_cache_dtype, "'");
  ReshapeAndCacheFlash::Check(SecondStep(args));
}

void RotaryEmbeddingAndCache::Lower(const Context& context, const Args& args) {
  const WriteCache::Args write = CacheWriteOf(args);
  // A bad slot must not be found only after the rotation has been written.
  if (context.device.type() == Device::Type::kCpu) write.RequireIndicesInRange();
  Run<RotateHeads>(context, RotationOf(args));
  Run<WriteCache>(context, write);
}

INFINI_OPS_DEFINE(RotaryEmbeddingAndCache, RotateHeads, WriteCache);

void PagedCachingInfinilm::Forward(const Context& context, const Arguments& arguments) {
  const Tensor k = arguments["k"];
  const Tensor v = arguments["v"];
  const Tensor slots = arguments["slot_mapping"];
  const Tensor k_cache = arguments["k_cache"];
  const Tensor v_cache = arguments["v_cache"];
  CheckTokens("k", k, "v", v, slots);
  CheckHeadMajorCaches(k, k_cache, v_cache);
  const auto side = [&](const Tensor& tokens, const Tensor& cache) {
    return SideOf(tokens, slots, InOneChunk(Transpose(cache, 1, 2)));
  };
  Run<WriteCache>(context, {WriteCache::Addressing::kSlots, "slot_mapping", slots, side(k, k_cache),
                            side(v, v_cache), k.dtype()});
}

INFINI_OPS_DEFINE(PagedCachingInfinilm, WriteCache);

void KvCachingInfinilm::Forward(const Context& context, const Arguments& arguments) {
  const Tensor k = arguments["k"];
  const Tensor v = arguments["v"];
  const Tensor lengths = arguments["past_kv_lengths"];
  const Tensor k_cache = arguments["k_cache"];
  const Tensor v_cache = arguments["v_cache"];
  RequireFloat("k", k);
  RequireRank("k", k, 4);
  RequireAlike("v", v, "k", k);
  RequireIndices("past_kv_lengths", lengths);
  RequireShape("past_kv_lengths", lengths, {k.size(0)}, "k", k);
  CheckHeadMajorCaches(k, k_cache, v_cache);
  Require(k_cache.size(0) == k.size(0) && k_cache.size(2) >= k.size(2), "k_cache must have ",
          k.size(0), " sequences of at least ", k.size(2), " places to match k ", k.shape(),
          ", got ", k_cache.shape());
  const auto side = [](const Tensor& tokens, const Tensor& cache) {
    return WriteCache::Side{Transpose(tokens, 1, 2), InOneChunk(Transpose(cache, 1, 2)),
                            std::nullopt};
  };
  Run<WriteCache>(context, {WriteCache::Addressing::kAppend, "past_kv_lengths", lengths,
                            side(k, k_cache), side(v, v_cache), k.dtype()});
}

INFINI_OPS_DEFINE(KvCachingInfinilm, WriteCache);

}  // namespace infini::ops
