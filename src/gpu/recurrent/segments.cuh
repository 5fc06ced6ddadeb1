#pragma once

// Cuts sequences into segments of `kTokens`, and numbers these with no scan over the batch: a
// sequence's first slot follows from its offset alone. Some slots stay unused. Sequences shorter
// than `kLeastTokens` may get none.

#include <cstdint>

#include "gpu/base/device.h"
#include "primitives/recurrent/batch.h"

namespace infini::ops::gpu {

template <int kTokens, int kLeastTokens>
struct Segments {
  static_assert(kLeastTokens == 1 || 2 * kLeastTokens <= kTokens);

  // Either numbering leaves room for each sequence's segments, and so the lower of the two does.
  INFINI_OPS_HOST_DEVICE static int64_t FirstSlot(int64_t first_row, int64_t sequence) {
    return attention::Min(first_row / kLeastTokens, first_row / kTokens + sequence);
  }

  static int64_t Slots(const recurrent::Batch& batch) {
    return FirstSlot(batch.tokens, batch.count());
  }

  // The only sequence that may have a segment in `slot`. It is in range whatever the offsets hold.
  __device__ static int64_t SequenceOf(const recurrent::Batch& batch, int64_t slot) {
    int64_t low = 0, high = batch.count() - 1;
    while (low < high) {
      const int64_t middle = (low + high + 1) / 2;
      if (FirstSlot(batch.Start(middle), middle) <= slot) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // Where the segment in `slot` begins within `sequence`. For an unused slot that lies outside it.
  __device__ static int64_t BeginOf(const recurrent::Sequence& sequence, int64_t slot) {
    return (slot - FirstSlot(sequence.first, sequence.index)) * kTokens;
  }
};

}  // namespace infini::ops::gpu
