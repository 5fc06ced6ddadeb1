#pragma once

// What a decode step brings into the L2 while the previous kernel still runs. That one may be
// writing the indices, so a state found here is only a guess: a wrong one wastes a prefetch.

#include <cstdint>

#include "gpu/attention/guess.cuh"
#include "primitives/recurrent/batch.h"

namespace infini::ops::gpu {

// A state that is in range, or `kNoState`.
__device__ __forceinline__ int64_t GuessState(const recurrent::Batch& batch, int64_t sequence) {
  if (sequence >= batch.sequences || batch.has_state_per_token) return recurrent::kNoState;
  const int64_t state = batch.state_indices ? Guess(batch.state_indices, sequence) : sequence;
  return batch.CheckState(state) ? recurrent::kNoState : state;
}

}  // namespace infini::ops::gpu
