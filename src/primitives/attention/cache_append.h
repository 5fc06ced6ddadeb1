#pragma once

// Attention over a cache to which new keys and values are first appended, and the work on single
// elements that its CPU and GPU kernels share.

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "core/float_formats.h"
#include "infini/ops/data_type.h"
#include "primitives/attention/attention.h"
#include "primitives/cache/write_cache.h"

namespace infini::ops {
namespace attention {

// Cosines or sines, `[position, pair]`.
struct AngleTable {
  const void* data = nullptr;
  int64_t position_stride = 0;
  int64_t pair_stride = 0;
  DataType dtype = DataType::kFloat32;

  INFINI_OPS_HOST_DEVICE float At(int64_t position, int pair) const {
    return LoadFloat(data, dtype, position * position_stride + pair * pair_stride);
  }
};

// `Attention::Args::max_cached_keys` keeps the positions inside the tables.
struct Rotary {
  AngleTable cos, sin;
  int num_pairs = 0;  // With none, nothing turns.
  bool interleaved = false;
  bool queries_advance = false;  // Else every query stands at the first new key's position.

  INFINI_OPS_HOST_DEVICE explicit operator bool() const { return num_pairs > 0; }

  // Element `dim` of `row` once it is turned to `position`.
  template <typename T>
  INFINI_OPS_HOST_DEVICE float Turn(const T* row, int64_t stride, int dim, int64_t position) const {
    const float own = ToFloat(row[dim * stride]);
    if (dim >= 2 * num_pairs) return own;
    const bool is_second = interleaved ? dim % 2 == 1 : dim >= num_pairs;
    const int pair = interleaved ? dim / 2 : dim - (is_second ? num_pairs : 0);
    const int distance = interleaved ? 1 : num_pairs;
    const float other = ToFloat(row[(is_second ? dim - distance : dim + distance) * stride]);
    return own * cos.At(position, pair) + (is_second ? other : -other) * sin.At(position, pair);
  }
};

}  // namespace attention

// Writes `attention.appended_keys` tokens at the end of every sequence, then runs `attention`. With
// `rotary`, the new keys and a copy of the queries are turned first.
struct CacheAppend {
  static constexpr std::string_view kName = "cache_append";
  using Feature = attention::Feature;

  struct Args {
    Attention::Args attention;
    attention::Operand new_keys, new_values;  // `[sequence, token, head, dim]`, of `dtype`.
    attention::Rotary rotary;

    // A sequence's rows are each KV head of each new token, then each query head to be turned.
    INFINI_OPS_HOST_DEVICE int64_t cache_rows() const {
      return int64_t{attention.appended_keys} * attention.num_kv_heads;
    }
    INFINI_OPS_HOST_DEVICE int64_t query_rows() const {
      return rotary ? int64_t{attention.max_queries} * attention.num_heads : 0;
    }
    INFINI_OPS_HOST_DEVICE int64_t rows_per_sequence() const { return cache_rows() + query_rows(); }

    // The number of elements in the turned queries, and where attention finds them.
    int64_t turned_size() const { return attention.batch * query_rows() * attention.head_dim; }
    attention::Operand TurnedQueries(void* memory) const {
      if (!rotary) return attention.q;
      const int64_t head_dim = attention.head_dim;
      return {memory, query_rows() * head_dim, attention.num_heads * head_dim, head_dim, 1};
    }

    // The number of the first new key, which is negative if the left pad covers it.
    INFINI_OPS_HOST_DEVICE int FirstNewKey(const attention::Sequence& sequence) const {
      return sequence.num_keys - attention.appended_keys;
    }

    // Does elements `first`, `first + step`, ... of one row. A bad index appends nothing.
    template <typename T>
    INFINI_OPS_HOST_DEVICE attention::BadIndex DoRow(const attention::Sequence& sequence,
                                                     int64_t row, const attention::Operand& turned,
                                                     int first, int step) const {
      const bool is_query = row >= cache_rows();
      if (is_query) TurnQuery<T>(sequence, row - cache_rows(), turned, first, step);
      if (is_query || sequence.bad) return sequence.bad;
      if (attention.kv_dtype == DataType::kFloat8E4M3) {
        return Append<T, Float8E4M3>(sequence, row, first, step);
      }
      if (attention.kv_dtype == DataType::kFloat8E5M2) {
        return Append<T, Float8E5M2>(sequence, row, first, step);
      }
      return Append<T, T>(sequence, row, first, step);
    }

   private:
    template <typename Cached>
    INFINI_OPS_HOST_DEVICE static Cached ToCache(float value, float scale) {
      if constexpr (sizeof(Cached) == 1) {
        constexpr bool kIsE4M3 = std::is_same_v<Cached, Float8E4M3>;
        return FromFloat<Cached>(
            ScaleForFloat8(value, scale, kIsE4M3 ? DataType::kFloat8E4M3 : DataType::kFloat8E5M2));
      } else {
        return FromFloat<Cached>(value);
      }
    }

    template <typename T, typename Cached>
    INFINI_OPS_HOST_DEVICE attention::BadIndex Append(const attention::Sequence& sequence,
                                                      int64_t row, int first, int step) const {
      const auto token = static_cast<int>(row / attention.num_kv_heads);
      const int64_t head = row - int64_t{token} * attention.num_kv_heads;
      const int key = FirstNewKey(sequence) + token;
      const int64_t position = sequence.first_key + key;
      const attention::KeyPlace place = attention.Locate(sequence, key);
      if (place.bad) return place.bad;

      const T* new_key = new_keys.Row<const T>(sequence.index, token, head);
      Cached* cached_key = attention.k.Row<Cached>(place.entry, place.token, head);
      const float k_scale = attention.k_scale.At(0, head, 1.0F);
      for (int dim = first; dim < attention.head_dim; dim += step) {
        cached_key[dim * attention.k.dim_stride] =
            ToCache<Cached>(rotary.Turn(new_key, new_keys.dim_stride, dim, position), k_scale);
      }
      const T* new_value = new_values.Row<const T>(sequence.index, token, head);
      Cached* cached_value = attention.v.Row<Cached>(place.entry, place.token, head);
      const float v_scale = attention.v_scale.At(0, head, 1.0F);
      for (int dim = first; dim < attention.value_dim; dim += step) {
        cached_value[dim * attention.v.dim_stride] =
            ToCache<Cached>(ToFloat(new_value[dim * new_values.dim_stride]), v_scale);
      }
      return {};
    }

    template <typename T>
    INFINI_OPS_HOST_DEVICE void TurnQuery(const attention::Sequence& sequence, int64_t row,
                                          const attention::Operand& turned, int first,
                                          int step) const {
      const int64_t query = row / attention.num_heads;
      const int64_t head = row - query * attention.num_heads;
      const int64_t position =
          sequence.first_key + FirstNewKey(sequence) + (rotary.queries_advance ? query : 0);

      const T* from = attention.q.Row<const T>(sequence.index, query, head);
      T* to = turned.Row<T>(sequence.index, query, head);
      for (int dim = first; dim < attention.head_dim; dim += step) {
        // A bad sequence has no position, but attention reads its queries all the same.
        to[dim] = sequence.bad
                      ? T{}
                      : FromFloat<T>(rotary.Turn(from, attention.q.dim_stride, dim, position));
      }
    }
  };
};

inline Features FeaturesOf(const CacheAppend::Args& args) {
  return Features(FeaturesOf(args.attention), attention::Feature::kAppend)
      .AddIf(static_cast<bool>(args.rotary), attention::Feature::kRotary);
}

}  // namespace infini::ops
