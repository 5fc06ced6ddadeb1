#pragma once

// A summary of a mask that all heads share. With it a tile skips the keys that its rows hide, and
// does not read the mask where it changes nothing: that is most of a causal, banded or padding
// mask.

#include <climits>
#include <cstddef>
#include <cstdint>

#include "gpu/base/launch.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::prefill {

// Of one or more rows of a mask. Either range may be reversed.
struct alignas(16) MaskSpan {
  attention::KeyRange seen;      // The rows hide every key outside it.
  attention::KeyRange unmasked;  // They leave every score inside it as it is.
};

class MaskSpans {
 public:
  MaskSpans() = default;
  explicit MaskSpans(const Attention::Args& args)
      : entries_(args.mask.entry_stride != 0 ? args.batch : 1),
        queries_(args.mask.token_stride != 0 ? args.max_queries : 1) {}

  INFINI_OPS_HOST_DEVICE int64_t size() const { return entries_ * queries_; }
  size_t size_bytes() const { return size() * sizeof(MaskSpan); }
  void PlaceAt(void* memory) { spans_ = static_cast<MaskSpan*>(memory); }

  __device__ int queries() const { return queries_; }
  __device__ MaskSpan& operator[](int64_t row) const { return spans_[row]; }

  // Of the queries `[first, end)` of a sequence. The whole warp calls.
  __device__ __forceinline__ MaskSpan Of(int64_t sequence, int first, int end) const {
    const MaskSpan* const rows = spans_ + (entries_ > 1 ? sequence * queries_ : 0);
    MaskSpan all = {{INT_MAX, 0}, {0, INT_MAX}};
#pragma unroll 2
    for (int query = first + static_cast<int>(threadIdx.x % 32); query < end; query += 32) {
      const MaskSpan row = rows[min(query, queries_ - 1)];
      all.seen = {min(all.seen.begin, row.seen.begin), max(all.seen.end, row.seen.end)};
      all.unmasked = {max(all.unmasked.begin, row.unmasked.begin),
                      min(all.unmasked.end, row.unmasked.end)};
    }
    const auto least = [](int key) { return __reduce_min_sync(kAllLanes, key); };
    const auto most = [](int key) { return __reduce_max_sync(kAllLanes, key); };
    return {{least(all.seen.begin), most(all.seen.end)},
            {most(all.unmasked.begin), least(all.unmasked.end)}};
  }

 private:
  MaskSpan* spans_ = nullptr;
  int64_t entries_ = 0;
  int queries_ = 0;
};

// Fills in `spans`, if there are any, for a dense batch.
void SummarizeMask(const Context& context, const Attention::Args& args, const MaskSpans& spans);

}  // namespace infini::ops::gpu::prefill
