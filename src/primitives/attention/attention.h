#pragma once

// The primitive that every attention operator lowers to, and the rules that all its kernels share:
// where a sequence lies, which keys a query sees, and which indices are out of range. The
// arithmetic that they share is in score.h and finish.h.

#include <cstdint>
#include <limits>
#include <string_view>

#include "core/float_formats.h"
#include "infini/ops/data_type.h"
#include "primitives/attention/features.h"

namespace infini::ops {
namespace attention {

inline constexpr int kMaxHeadDim = 576;
// The most queries or keys in one sequence. A position plus a window then fits an `int`.
inline constexpr int kMaxLength = 1 << 29;
// A window that hides nothing.
inline constexpr int kUnbounded = 1 << 30;
// The score of a hidden key, and the sink of a head that has none.
inline constexpr float kNoScore = -std::numeric_limits<float>::infinity();

// A tensor `[entry, token, head, dim]`, with strides in elements. An entry is a sequence of a dense
// batch, or a page. A ragged tensor has one entry, and an `entry_stride` of 0.
struct Operand {
  void* data = nullptr;
  int64_t entry_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t dim_stride = 0;

  INFINI_OPS_HOST_DEVICE int64_t Offset(int64_t entry, int64_t token, int64_t head) const {
    return entry * entry_stride + token * token_stride + head * head_stride;
  }

  template <typename T>
  INFINI_OPS_HOST_DEVICE T* Row(int64_t entry, int64_t token, int64_t head) const {
    return static_cast<T*>(data) + Offset(entry, token, head);
  }
};

// Optional int32, uint32 or int64 indices, `[row]` or `[row, column]`.
struct Indices {
  const void* data = nullptr;
  const char* name = nullptr;  // The operator's parameter, for errors. A host address.
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  DataType dtype = DataType::kInt32;

  INFINI_OPS_HOST_DEVICE explicit operator bool() const { return name != nullptr; }

  INFINI_OPS_HOST_DEVICE int64_t At(int64_t row, int64_t column = 0) const {
    return Widen(Fetch(row, column));
  }

  // `At` in two steps. A GPU thread waits for the load only in the second.
  INFINI_OPS_HOST_DEVICE uint64_t Fetch(int64_t row, int64_t column) const {
    const int64_t offset = row * row_stride + column * column_stride;
    if (dtype == DataType::kInt64) return static_cast<const uint64_t*>(data)[offset];
    return static_cast<const uint32_t*>(data)[offset];
  }

  INFINI_OPS_HOST_DEVICE int64_t Widen(uint64_t bits) const {
    return dtype == DataType::kInt32 ? static_cast<int32_t>(bits) : static_cast<int64_t>(bits);
  }
};

// Optional fp32 values `[sequence, head]`. Either stride may be 0.
struct HeadValues {
  const float* data = nullptr;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;

  INFINI_OPS_HOST_DEVICE float At(int64_t sequence, int64_t head, float otherwise) const {
    return data != nullptr ? data[sequence * sequence_stride + head * head_stride] : otherwise;
  }
};

// Optional scores `[head]`, of any float dtype.
struct Sinks {
  const void* data = nullptr;
  int64_t head_stride = 0;
  DataType dtype = DataType::kFloat32;

  INFINI_OPS_HOST_DEVICE float At(int64_t head) const {
    return data != nullptr ? LoadFloat(data, dtype, head * head_stride) : kNoScore;
  }
};

// An index that is not in `[0, limit)`, or nothing.
struct BadIndex {
  const char* name = nullptr;
  int64_t value = 0;
  int64_t limit = 0;

  INFINI_OPS_HOST_DEVICE explicit operator bool() const { return name != nullptr; }
};

// The keys `[begin, end)` of a sequence. Never reversed.
struct KeyRange {
  int begin = 0;
  int end = 0;

  INFINI_OPS_HOST_DEVICE bool Contains(int key) const { return key >= begin && key < end; }
};

// Where one sequence lies. Query `i` is token `first_query + i` of entry `index` in `q`, `out` and
// `lse`. Key `j` is at position `first_key + j`: see `Attention::Args::Locate`.
struct Sequence {
  int64_t index = 0;
  int64_t first_query = 0;
  int64_t kv_entry = 0;  // Unused with pages.
  int64_t first_key = 0;
  int num_queries = 0;
  int num_keys = 0;
  int diagonal = 0;  // Query `i` stands at key `i + diagonal`.
  // With a bad index the sequence has no keys, and no queries either if they cannot be found. A
  // kernel reports it and carries on as usual, so it skips those rows or fills them with zeros.
  BadIndex bad;
};

// Where one key and its value lie in `k` and `v`. Nothing may be read there if `bad` is set.
struct KeyPlace {
  int64_t entry = 0;
  int64_t token = 0;
  BadIndex bad;
};

template <typename T>
INFINI_OPS_HOST_DEVICE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
INFINI_OPS_HOST_DEVICE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

}  // namespace attention

// For query `i` of head `h`, over the keys `j` that it sees, with `g = h / group_size()`:
//
//   s[j] = scale * q_scale[g] * k_scale[g] * dot(q[i], k[j])
//   s[j] = softcap * tanh(s[j] / softcap)                    if softcap > 0
//   s[j] += mask[i, j] - alibi_slope * |i + diagonal - j|    a mask of false or -inf hides the key
//   lse[i] = log(sum(exp(s)) + exp(sinks[h]))
//   out[i] = v_scale[g] * exp(s - lse[i]) @ v
//
// A query that sees no key gives zeros, and an `lse` of its sink or else +inf. `scale` may be zero
// or negative. Keys, values and page ids outside `VisibleKeys` of a whole sequence may hold
// anything.
//
// Kernels may assume `HasOutput()`, and on the CPU that every index has been checked. `head_dim`
// and every key count may be 0, and a single entry, token or head has stride 0.
struct Attention {
  static constexpr std::string_view kName = "attention";
  using Feature = attention::Feature;

  struct Args {
    DataType dtype = DataType::kFloat32;     // Of `out`: fp16, bf16 or fp32.
    DataType q_dtype = DataType::kFloat32;   // `dtype`; or `kv_dtype`, with a 16-bit `out`.
    DataType kv_dtype = DataType::kFloat32;  // `dtype`, or fp8.
    DataType mask_dtype = DataType::kBool;   // Or fp16, bf16 or fp32.

    attention::Operand q, k, v, out;
    attention::Operand lse;   // Optional, fp32, indexed like `out`.
    attention::Operand mask;  // Optional, `[sequence, query, head, key]`. Strides may be 0.

    int64_t batch = 0;
    int num_heads = 0;
    int num_kv_heads = 0;
    int head_dim = 0;
    int value_dim = 0;

    // Queries are dense, `max_queries` to a sequence, or ragged with at most that many.
    attention::Indices query_offsets;  // `[batch + 1]` running totals, if ragged.
    int64_t query_tokens = 0;          // The size of `q` along its tokens.
    int max_queries = 0;

    int64_t kv_entries = 0;  // The size of `k` and `v` along their entries (or pages),
    int64_t kv_tokens = 0;   // and along their tokens (the page size).

    // A sequence's length comes from `key_lengths`, else `key_offsets`, else it is `max_keys`.
    // With both, it must end by the next offset.
    attention::Indices key_offsets;  // `[batch + 1]` running totals, paged or not.
    attention::Indices key_lengths;  // `[batch]`, not counting `appended_keys`.
    int appended_keys = 0;
    int max_cached_keys = attention::kMaxLength;  // A limit on `key_lengths` besides the capacity.
    int max_keys = 0;  // With offsets or lengths, only a hint for planning the work.

    attention::Indices kv_entry_ids;  // `[batch]`: each sequence's entry, if not its own index.
    attention::Indices left_pads;     // `[batch]`: the number of leading keys to leave out.
    attention::Indices block_table;   // `[batch, max_pages]`, if paged.
    int64_t max_pages = 0;

    // A query at key `c` sees `[c - window_left, c + window_right]`; causal is a right window of 0.
    int window_left = attention::kUnbounded;
    int window_right = attention::kUnbounded;
    bool top_left = false;  // The first query stands at the first key, not the last at the last.

    float scale = 1.0F;
    float softcap = 0.0F;
    float inverse_softcap = 0.0F;
    attention::HeadValues alibi_slopes;               // By query head.
    attention::HeadValues q_scale, k_scale, v_scale;  // By KV head, for fp8.
    attention::Sinks sinks;

    INFINI_OPS_HOST_DEVICE int group_size() const { return num_heads / num_kv_heads; }

    INFINI_OPS_HOST_DEVICE bool HasOutput() const {
      return batch > 0 && num_heads > 0 && max_queries > 0 && value_dim > 0;
    }

    bool HasWindow() const {
      return attention::Min(window_left, window_right) < attention::kUnbounded;
    }

    INFINI_OPS_HOST_DEVICE bool HasFloat8Queries() const { return q_dtype != dtype; }

    // Whether each value is the start of its key, as in latent attention, so one load serves both.
    bool ValuesArePrefixOfKeys() const {
      return v.data == k.data && value_dim <= head_dim && v.entry_stride == k.entry_stride &&
             v.token_stride == k.token_stride && v.head_stride == k.head_stride &&
             v.dim_stride == k.dim_stride;
    }

    // The number of positions that one sequence can address.
    INFINI_OPS_HOST_DEVICE int64_t capacity() const {
      return block_table ? max_pages * kv_tokens : kv_tokens;
    }

    // Reads and checks everything about sequence `index` but its page ids.
    INFINI_OPS_HOST_DEVICE attention::Sequence Resolve(int64_t index) const {
      attention::Sequence sequence;
      sequence.index = index;
      sequence.bad = FindQueries(sequence);
      if (!sequence.bad) sequence.bad = FindKeys(sequence);
      sequence.diagonal = top_left ? 0 : sequence.num_keys - sequence.num_queries;
      return sequence;
    }

    // The keys that any of the queries `first` to `last`, inclusive, sees, before the mask.
    INFINI_OPS_HOST_DEVICE attention::KeyRange VisibleKeys(const attention::Sequence& sequence,
                                                           int first, int last) const {
      const int past_last = attention::Max(last + sequence.diagonal + window_right + 1, 0);
      const int end = attention::Min(past_last, sequence.num_keys);
      return {attention::Min(attention::Max(first + sequence.diagonal - window_left, 0), end), end};
    }

    INFINI_OPS_HOST_DEVICE attention::KeyRange VisibleKeys(const attention::Sequence& sequence,
                                                           int query) const {
      return VisibleKeys(sequence, query, query);
    }

    INFINI_OPS_HOST_DEVICE attention::KeyRange VisibleKeys(
        const attention::Sequence& sequence) const {
      if (sequence.num_queries == 0) return {};
      return VisibleKeys(sequence, 0, sequence.num_queries - 1);
    }

    // Whether `page`, read from `block_table`, is out of range.
    INFINI_OPS_HOST_DEVICE attention::BadIndex CheckPage(int64_t page) const {
      if (page >= 0 && page < kv_entries) return {};
      return {block_table.name, page, kv_entries};
    }

    // Finds key `key < sequence.num_keys`, and checks its page id.
    INFINI_OPS_HOST_DEVICE attention::KeyPlace Locate(const attention::Sequence& sequence,
                                                      int key) const {
      const int64_t position = sequence.first_key + key;
      if (!block_table) return {sequence.kv_entry, position, {}};
      // Both are at most `kMaxLength`, and a 32-bit division is several times cheaper.
      const auto page_size = static_cast<uint32_t>(kv_tokens);
      const auto paged_position = static_cast<uint32_t>(position);
      const int64_t page = block_table.At(sequence.index, paged_position / page_size);
      return {page, paged_position % page_size, CheckPage(page)};
    }

   private:
    INFINI_OPS_HOST_DEVICE attention::BadIndex FindQueries(attention::Sequence& sequence) const {
      if (!query_offsets) {
        sequence.num_queries = max_queries;
        return {};
      }
      const int64_t begin = query_offsets.At(sequence.index);
      const int64_t end = query_offsets.At(sequence.index + 1);
      const attention::BadIndex bad =
          CheckSpan(query_offsets, begin, end, query_tokens, max_queries);
      if (bad) return bad;
      sequence.first_query = begin;
      sequence.num_queries = static_cast<int>(end - begin);
      return {};
    }

    INFINI_OPS_HOST_DEVICE attention::BadIndex FindKeys(attention::Sequence& sequence) const {
      int64_t longest = attention::Min<int64_t>(capacity(), attention::kMaxLength);
      int64_t first = 0;
      int64_t length = max_keys;
      int64_t entry = key_offsets ? 0 : sequence.index;
      if (key_offsets) {
        const int64_t begin = key_offsets.At(sequence.index);
        const int64_t end = key_offsets.At(sequence.index + 1);
        const int64_t total = block_table ? INT64_MAX / 2 : kv_tokens;
        const attention::BadIndex bad = CheckSpan(key_offsets, begin, end, total, longest);
        if (bad) return bad;
        first = block_table ? 0 : begin;
        length = longest = end - begin;
      }
      if (key_lengths) {
        const int64_t cached = key_lengths.At(sequence.index);
        const int64_t limit = attention::Min<int64_t>(longest - appended_keys, max_cached_keys) + 1;
        if (cached < 0 || cached >= limit) return {key_lengths.name, cached, limit};
        length = cached + appended_keys;
      }
      if (kv_entry_ids) {
        entry = kv_entry_ids.At(sequence.index);
        if (entry < 0 || entry >= kv_entries) return {kv_entry_ids.name, entry, kv_entries};
      }
      const int64_t pad = left_pads ? left_pads.At(sequence.index) : 0;
      if (pad < 0 || pad > length) return {left_pads.name, pad, length + 1};
      sequence.kv_entry = entry;
      sequence.first_key = first + pad;
      sequence.num_keys = static_cast<int>(length - pad);
      return {};
    }

    // Two running totals must ascend within `[0, total]`, by at most `longest`.
    INFINI_OPS_HOST_DEVICE static attention::BadIndex CheckSpan(const attention::Indices& offsets,
                                                                int64_t begin, int64_t end,
                                                                int64_t total, int64_t longest) {
      if (end < 0 || end > total) return {offsets.name, end, total + 1};
      if (begin < 0 || begin > end) return {offsets.name, begin, end + 1};
      if (end - begin > longest) return {offsets.name, end, begin + longest + 1};
      return {};
    }
  };
};

inline Features FeaturesOf(const Attention::Args& args) {
  using attention::Feature;
  return Features(args.dtype, args.kv_dtype)
      .AddIf(static_cast<bool>(args.query_offsets), Feature::kRaggedQueries)
      .AddIf(static_cast<bool>(args.key_offsets), Feature::kKeyOffsets)
      .AddIf(static_cast<bool>(args.key_lengths), Feature::kKeyLengths)
      .AddIf(static_cast<bool>(args.kv_entry_ids), Feature::kEntryIds)
      .AddIf(static_cast<bool>(args.left_pads), Feature::kLeftPads)
      .AddIf(static_cast<bool>(args.block_table), Feature::kPages)
      .AddIf(args.HasWindow(), Feature::kWindow)
      .AddIf(args.top_left, Feature::kTopLeft)
      .AddIf(args.softcap > 0, Feature::kSoftcap)
      .AddIf(args.alibi_slopes.data != nullptr, Feature::kAlibi)
      .AddIf(args.mask.data != nullptr, attention::MaskFeature(args.mask_dtype, args.dtype))
      .AddIf(args.HasFloat8Queries(), Feature::kFloat8Queries)
      .AddIf(args.sinks.data != nullptr, Feature::kSinks)
      .AddIf(args.lse.data != nullptr, Feature::kLogSumExp);
}

}  // namespace infini::ops
