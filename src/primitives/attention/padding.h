#pragma once

#include <cstdint>
#include <string_view>

#include "core/float_formats.h"
#include "primitives/attention/attention.h"
#include "primitives/attention/finish.h"

namespace infini::ops {

// Finishes the queries that follow the last sequence of a ragged batch, as rows that see no key. A
// captured graph has them when its batch is padded to a fixed size.
struct AttentionPadding {
  static constexpr std::string_view kName = "attention_padding";
  using Feature = attention::Feature;

  struct Args {
    Attention::Args attention;  // With `query_offsets`. Its batch may be empty.

    INFINI_OPS_HOST_DEVICE int64_t FirstToken() const {
      return attention.query_offsets.At(attention.batch);
    }

    INFINI_OPS_HOST_DEVICE attention::BadIndex CheckFirstToken(int64_t token) const {
      if (token >= 0 && token <= attention.query_tokens) return {};
      return {attention.query_offsets.name, token, attention.query_tokens + 1};
    }

    // Row `token * num_heads + head` is one head of one query.
    INFINI_OPS_HOST_DEVICE int64_t num_rows() const {
      return attention.query_tokens * attention.num_heads;
    }

    // Does elements `first`, `first + step`, ... of one row.
    template <typename T>
    INFINI_OPS_HOST_DEVICE void DoRow(int64_t row, int first, int step) const {
      const int64_t token = row / attention.num_heads;
      const int64_t head = row - token * attention.num_heads;
      T* const out = attention.out.Row<T>(0, token, head);
      for (int dim = first; dim < attention.value_dim; dim += step) {
        out[dim * attention.out.dim_stride] = T{};
      }
      if (first != 0 || attention.lse.data == nullptr) return;
      *attention.lse.Row<float>(0, token, head) =
          attention::LogSumExpWithoutKeys(attention.sinks.At(head));
    }
  };
};

inline Features FeaturesOf(const AttentionPadding::Args& args) {
  return Features(args.attention.dtype)
      .AddIf(args.attention.sinks.data != nullptr, attention::Feature::kSinks)
      .AddIf(args.attention.lse.data != nullptr, attention::Feature::kLogSumExp);
}

}  // namespace infini::ops
