#include "primitives/recurrent/batch.h"

#include "core/check.h"

namespace infini::ops::recurrent {

void RequireValidIndices(const Batch& batch) {
  const auto raise_if_set = [](const BadIndex& bad) {
    if (bad) RequireIndex(bad.name, bad.value, bad.limit);
  };
  for (int64_t index = 0; index < batch.sequences; ++index) {
    const Sequence sequence = batch.Resolve(index);
    raise_if_set(sequence.bad);
    if (!batch.has_state_per_token) continue;
    for (int64_t token = 0; token < sequence.length; ++token) {
      raise_if_set(batch.CheckState(batch.state_indices.At(index, token)));
    }
  }
}

}  // namespace infini::ops::recurrent
