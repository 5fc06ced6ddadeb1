#pragma once

// The parts of a KV cache write: finding a token's place, and storing `kSize` elements there.

#include <cstdint>

#include "core/ranked_view.h"
#include "gpu/base/index_guard.h"
#include "gpu/base/items.cuh"
#include "gpu/base/vector.cuh"
#include "gpu/elementwise/quantize.cuh"
#include "primitives/cache/write_cache.h"

namespace infini::ops::gpu {

// Whether the sources can be read in vectors, none of which straddles two chunks of a cache.
inline bool HasVectors(const WriteCache::Args& args) {
  const auto has_vectors = [](const WriteCache::Side& side) {
    return side.cache.size(4) * side.source.element_size() % kVectorBytes == 0 &&
           HasAlignedRows(side.source, kVectorBytes);
  };
  return has_vectors(args.key) && has_vectors(args.value);
}

// Whether a page of values keeps each column's tokens side by side.
inline bool IsTokenMinor(const WriteCache::Args& args) {
  return args.value.cache.size(1) > 1 && args.value.cache.stride(1) == 1;
}

struct CachePlace {
  std::int64_t page;  // Negative for a token that is not to be written.
  std::int64_t place;
};

class CachePlaces {
 public:
  CachePlaces(const Context& context, const WriteCache::Args& args)
      : guard_(context, args.indices_name),
        indices_(args.indices),
        page_size_(Dim(args.key.cache, 1)),
        limit_(args.IndexLimit()),
        appends_(args.addressing == WriteCache::Addressing::kAppend) {}

  __device__ __forceinline__ const void* IndexAddress(std::int64_t entry) const {
    return indices_.AddressOf(entry);
  }

  // Apart from `Locate`, so that this load and the data's can be in flight together.
  __device__ __forceinline__ std::int64_t Index(std::int64_t entry) const {
    return indices_(entry);
  }

  __device__ __forceinline__ CachePlace Locate(std::int64_t index, std::int64_t entry,
                                               std::int64_t step) const {
    const bool is_padding = !appends_ && index == WriteCache::kPaddingSlot;
    if (is_padding || !guard_.Check(index, limit_)) return {-1, 0};
    if (appends_) return {entry, index + step};
    const std::int64_t place = page_size_.Split(index);
    return {index, place};
  }

 private:
  IndexGuard guard_;
  IndexView<1> indices_;
  Divisor page_size_;
  std::int64_t limit_;
  bool appends_;
};

// Keys or values.
template <typename T, int kSize>
class CacheSide {
 public:
  CacheSide(const WriteCache::Side& side, DataType format)
      : source_(side.source),
        cache_(side.cache),
        chunk_size_(Dim(side.cache, 4)),
        format_(format),
        stores_vectors_(HasAlignedRows(side.cache, kSize * side.cache.element_size())) {
    if (side.scale) scales_ = RankedView<const float, 1>(*side.scale);
  }

  __device__ __forceinline__ const T* Source(std::int64_t entry, std::int64_t step,
                                             std::int64_t head, std::int64_t column) const {
    return source_.At(entry, step, head) + (kSize == 1 ? column * source_.strides[3] : column);
  }

  template <bool kQuantizes>
  __device__ __forceinline__ void Store(const CachePlace& at, std::int64_t head,
                                        std::int64_t column, const Vector<T, kSize>& values) const {
    const std::int64_t in_chunk = chunk_size_.Split(column);
    const std::int64_t offset = cache_.Offset(at.page, at.place, head, column, in_chunk);
    if constexpr (kQuantizes) {
      Put(offset, Quantized(values, *scales_.At(head)));
    } else {
      Put(offset, values);
    }
  }

 private:
  using Bytes = Vector<std::uint8_t, kSize>;

  __device__ __forceinline__ Bytes Quantized(const Vector<T, kSize>& values, float scale) const {
    if (format_ == DataType::kFloat8E5M2) {
      return Bytes::Generate([&](int i) {
        return FromFloat<Float8E5M2>(ScaleForFloat8(ToFloat(values[i]), scale, format_)).bits;
      });
    }
    const auto scaled = [&](int i) { return ToFloat(values[i]) / scale; };
    if constexpr (kSize == 1) {
      return Bytes::Generate([&](int i) { return QuantizedByte<false>(scaled(i)); });
    } else {
      return {Vector<std::uint32_t, kSize / 4>::Generate([&](int i) {
                return QuantizedWord<false>(scaled(4 * i), scaled(4 * i + 1), scaled(4 * i + 2),
                                            scaled(4 * i + 3));
              }).word};
    }
  }

  template <typename Stored>
  __device__ __forceinline__ void Put(std::int64_t offset,
                                      const Vector<Stored, kSize>& values) const {
    Stored* const target = static_cast<Stored*>(cache_.data) + offset;
    if (kSize == 1 || stores_vectors_) {
      values.Store(target);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) target[i * cache_.strides[4]] = values[i];
    }
  }

  RankedView<const T, 4> source_;
  RankedView<void, 5> cache_;
  RankedView<const float, 1> scales_;
  Divisor chunk_size_;
  DataType format_;
  bool stores_vectors_;
};

}  // namespace infini::ops::gpu
