#pragma once

// The packed sequences of a recurrent layer and their states, for the host and for GPUs. Every
// index that these operators read is checked here.

#include <cstdint>
#include <optional>

#include "core/float_formats.h"
#include "core/views.h"
#include "primitives/attention/attention.h"

namespace infini::ops::recurrent {

using attention::BadIndex;
using attention::Indices;

inline constexpr int64_t kNoState = -1;

// A kernel computes `length` rows of `out` from row `first` on, and fills the rest of its `rows`
// with zeros. Padding has no length, and neither has a sequence with a bad index.
struct Sequence {
  int64_t index = 0;
  int64_t first = 0;
  int64_t length = 0;
  int64_t rows = 0;  // Those of the last sequence reach to the end of `out`.
  int64_t state = kNoState;
  int64_t accepted = 1;
  bool has_initial_state = true;
  BadIndex bad;
};

struct Batch {
  // For `Args` with the four optional tensors of these operators. `most_drafts` is the longest
  // sequence that the states have room for while speculating.
  template <typename Args>
  Batch(const Args& args, const Tensor& states, int64_t most_drafts)
      : offsets(IndicesOf("cu_seqlens", args.cu_seqlens)),
        state_indices(IndicesOf("state_indices", args.state_indices)),
        accepted(IndicesOf("num_accepted_tokens", args.num_accepted_tokens)),
        tokens(Dim(args.out, 0)),
        sequences(args.cu_seqlens ? Dim(*args.cu_seqlens, 0) - 1 : tokens),
        num_states(Dim(states, 0)),
        most_drafts(most_drafts),
        has_state_per_token(args.state_indices && args.state_indices->ndim() == 2) {
    if (!args.has_initial_state) return;
    has_initial_state = DataAs<const uint8_t>(*args.has_initial_state);
    has_initial_state_stride = args.has_initial_state->stride(0);
  }

  // How many sequences to `Resolve`. With none, one still has to fill `out` with zeros.
  INFINI_OPS_HOST_DEVICE int64_t count() const { return sequences > 0 ? sequences : 1; }

  INFINI_OPS_HOST_DEVICE bool is_speculating() const { return static_cast<bool>(accepted); }

  // Whether each token is known to be a sequence of its own, as in a plain decode step.
  bool has_single_tokens() const { return !offsets && !is_speculating() && tokens > 0; }

  // Unchecked.
  INFINI_OPS_HOST_DEVICE int64_t Start(int64_t index) const {
    return offsets ? offsets.At(index) : index;
  }

  INFINI_OPS_HOST_DEVICE Sequence Resolve(int64_t index) const {
    Sequence sequence;
    sequence.index = index;
    if (sequences == 0) {
      sequence.rows = tokens;
      return sequence;
    }
    // The loads come before the checks, so that a GPU waits for all of them at once.
    const uint64_t first_bits = offsets ? offsets.Fetch(index, 0) : 0;
    const uint64_t end_bits = offsets ? offsets.Fetch(index + 1, 0) : 0;
    const uint8_t has_initial = HasInitialState(index);
    int64_t state = state_indices && !has_state_per_token ? state_indices.At(index) : index;
    const int64_t first = offsets ? offsets.Widen(first_bits) : index;
    const int64_t end = offsets ? offsets.Widen(end_bits) : index + 1;

    if (end < 0 || end > tokens) return Failed(sequence, {offsets.name, end, tokens + 1});
    if (first < 0 || first > end) return Failed(sequence, {offsets.name, first, end + 1});
    sequence.first = first;
    sequence.rows = (index == sequences - 1 ? tokens : end) - first;
    if (first == end || state == kNoState) return sequence;
    if (is_speculating()) {
      sequence.accepted = accepted.At(index);
      // An error gives a range that starts at 0, so a count of 0 is reported as entry -1.
      if (sequence.accepted == 0) return Failed(sequence, {last_accepted_name, -1, most_drafts});
      if (sequence.accepted < 0 || sequence.accepted > most_drafts) {
        return Failed(sequence, {accepted.name, sequence.accepted, most_drafts + 1});
      }
      if (has_state_per_token) state = state_indices.At(index, sequence.accepted - 1);
      if (state == kNoState) return sequence;
      if (end - first > most_drafts) {
        return Failed(sequence, {offsets.name, end, first + most_drafts + 1});
      }
    }
    sequence.bad = CheckState(state);
    if (sequence.bad) return sequence;
    sequence.length = end - first;
    sequence.state = state;
    sequence.has_initial_state = has_initial != 0;
    return sequence;
  }

  // The same, in far fewer instructions, if the batch `has_single_tokens`.
  INFINI_OPS_HOST_DEVICE Sequence ResolveSingleToken(int64_t index) const {
    Sequence sequence;
    sequence.index = sequence.first = index;
    sequence.rows = 1;
    const uint8_t has_initial = HasInitialState(index);
    const int64_t state = state_indices ? state_indices.At(index) : index;
    sequence.bad = CheckState(state);
    if (sequence.bad || state == kNoState) return sequence;
    sequence.length = 1;
    sequence.state = state;
    sequence.has_initial_state = has_initial != 0;
    return sequence;
  }

  INFINI_OPS_HOST_DEVICE BadIndex CheckState(int64_t state) const {
    if (state >= kNoState && state < num_states) return {};
    return {state_indices.name, state, num_states};
  }

  Indices offsets, state_indices, accepted;
  const char* last_accepted_name = "num_accepted_tokens - 1";  // A host address.
  const uint8_t* has_initial_state = nullptr;
  int64_t has_initial_state_stride = 0;
  int64_t tokens, sequences, num_states, most_drafts;
  bool has_state_per_token;  // `state_indices` is `[B, most_drafts]`.

 private:
  static Indices IndicesOf(const char* name, const std::optional<Tensor>& tensor) {
    if (!tensor) return {};
    const int64_t column_stride = tensor->ndim() == 2 ? tensor->stride(1) : 0;
    return {tensor->data(), name, tensor->stride(0), column_stride, tensor->dtype()};
  }

  INFINI_OPS_HOST_DEVICE uint8_t HasInitialState(int64_t index) const {
    return has_initial_state != nullptr ? has_initial_state[index * has_initial_state_stride] : 1;
  }

  INFINI_OPS_HOST_DEVICE static Sequence Failed(Sequence sequence, const BadIndex& bad) {
    sequence.bad = bad;
    return sequence;
  }
};

// Raises the first bad index of a batch that is on the CPU.
void RequireValidIndices(const Batch& batch);

}  // namespace infini::ops::recurrent
