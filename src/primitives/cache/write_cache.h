#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/ranked_view.h"
#include "core/views.h"
#include "infini/ops/reshape_and_cache.h"
#include "infini/ops/reshape_and_cache_flash.h"
#include "infini/ops/rotary_embedding_and_cache.h"
#include "primitives/cache/rotate_heads.h"

namespace infini::ops {

// The primitive behind every write to a KV cache: entry `b` is a run of `S` tokens.
struct WriteCache {
  static constexpr std::string_view kName = "write_cache";

  // Numbered apart from `RotateHeads::Feature`, since the fused operator has both.
  enum class Feature { kAppend = 32, kScales };

  enum class Addressing {
    kSlots,   // S is 1, and the token goes to slot `indices[b]` of the whole cache; -1 is padding.
    kAppend,  // The run goes to page `b`, from place `indices[b]` on.
  };

  static constexpr std::int64_t kPaddingSlot = -1;

  // Keys or values. `D` may differ between the two, and may be 0.
  struct Side {
    Tensor source;                // [B, S, G, D]
    Tensor cache;                 // [N, P, G, D / x, x]
    std::optional<Tensor> scale;  // [G], given exactly when the format is fp8.
  };

  struct Args {
    Addressing addressing;
    const char* indices_name;  // For errors; a string literal.
    Tensor indices;            // [B]
    Side key, value;
    DataType format;  // Of the caches: the sources' dtype, or one of fp8.

    bool quantizes() const { return key.scale.has_value(); }

    // What an index must stay below.
    std::int64_t IndexLimit() const {
      const std::int64_t page_size = Dim(key.cache, 1);
      if (addressing == Addressing::kSlots) return Dim(key.cache, 0) * page_size;
      return page_size - Dim(key.source, 1) + 1;
    }

    // For tensors on the CPU.
    void RequireIndicesInRange() const;
  };
};

Features FeaturesOf(const WriteCache::Args& args);
Features FeaturesOf(const ReshapeAndCache::Args& args);
Features FeaturesOf(const ReshapeAndCacheFlash::Args& args);
Features FeaturesOf(const RotaryEmbeddingAndCache::Args& args);

// Writes by slot, to a cache of the tokens' dtype or of scaled fp8.
inline constexpr Features kSlotWrites(kFloats, kFloat8s, kIndexTypes, WriteCache::Feature::kScales);

// What an fp8 cache holds for `value`, as a float that narrowing will not overflow. NaN stays.
INFINI_OPS_HOST_DEVICE float ScaleForFloat8(float value, float scale, DataType format) {
  const float largest = format == DataType::kFloat8E4M3 ? 448.0F : 57344.0F;
  const float scaled = value / scale;
  if (scaled > largest) return largest;
  return scaled < -largest ? -largest : scaled;
}

// `args` must have passed their check.
WriteCache::Args CacheWriteOf(const ReshapeAndCache::Args& args);

// The two steps of the fused operator, whose arguments must have passed their check.
RotateHeads::Args RotationOf(const RotaryEmbeddingAndCache::Args& args);
WriteCache::Args CacheWriteOf(const RotaryEmbeddingAndCache::Args& args);

}  // namespace infini::ops
