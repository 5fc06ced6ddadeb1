#pragma once

// What a warp of the decode kernel brings into the L2 while the previous kernel still runs.
//
// Finding its first keys takes the lengths and a page id, which that kernel may be writing. So they
// are only guesses: a wrong one wastes a prefetch, and all is read again after the wait. On an
// H100 the prefetch saves about 4% of a call, and a list of pieces that holds about 0.5 µs.

#include <cstdint>

#include "gpu/attention/guess.cuh"
#include "gpu/attention/sm80/decode/schedule.cuh"
#include "gpu/base/launch.h"
#include "primitives/attention/attention.h"

namespace infini::ops::gpu::decode {

// The start of the indices, which a layer's weights have displaced.
__device__ __forceinline__ void PrefetchIndices(const Attention::Args& args, int item) {
  constexpr int kLineIndices = 16;  // Half a line if they are int32.
  const attention::Indices& lengths = args.key_offsets ? args.key_offsets : args.key_lengths;
  if (lengths && item * kLineIndices < args.batch) PrefetchIndex(lengths, item * kLineIndices);
  const int lines_per_row = CeilDiv(static_cast<int>(args.max_pages), kLineIndices);
  if (lines_per_row > 0 && item / lines_per_row < args.batch) {
    PrefetchIndex(args.block_table, item / lines_per_row, item % lines_per_row * kLineIndices);
  }
}

// For `Run`, in a call that `guesses_keys`.
class GuessedSequences {
 public:
  // Negative for a length that is out of range.
  __device__ static int CountKeys(const Attention::Args& args, int index) {
    if (!args.key_lengths) return args.max_keys;
    const int64_t cached = Guess(args.key_lengths, index);
    const int64_t longest = attention::Min<int64_t>(args.capacity(), attention::kMaxLength);
    const bool is_valid =
        cached >= 0 && cached <= longest - args.appended_keys && cached <= args.max_cached_keys;
    return is_valid ? static_cast<int>(cached) + args.appended_keys : -1;
  }

  __device__ attention::Sequence At(const Attention::Args& args, const Plan& /*plan*/, int index) {
    index_ = index;
    keys_ = CountKeys(args, index);
    attention::Sequence sequence;
    sequence.index = sequence.kv_entry = index;
    sequence.num_queries = args.max_queries;
    sequence.num_keys = attention::Max(keys_, 0);
    sequence.diagonal = args.top_left ? 0 : sequence.num_keys - sequence.num_queries;
    return sequence;
  }

  // After the wait: whether this lane's sequence is as guessed, in a call that `has_only_lengths`.
  __device__ bool Holds(const Attention::Args& args) const {
    return keys_ >= 0 && StoredSequences::CountKeys(args, index_) == static_cast<uint64_t>(keys_);
  }

 private:
  int index_ = 0;
  int keys_ = -1;
};

// Whole, aligned chunks of 16 bytes.
__device__ __forceinline__ void PrefetchRow(const void* row, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  constexpr int kLineBytes = 128;
  if (bytes > kLineBytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(bytes) : "memory");
    return;
  }
#endif
  Prefetch(row);
}

// One key and its value for each lane. On an H100 more only delay the loads that follow.
template <int kElementBytes>
__device__ __forceinline__ void PrefetchFirstKeys(const Attention::Args& args, const Plan& plan,
                                                  const Piece& piece, int kv_head) {
  int64_t entry = piece.sequence.kv_entry;
  int token = piece.keys.begin + static_cast<int>(threadIdx.x);
  if (token >= piece.keys.end) return;
  if (args.block_table) {
    const auto column = static_cast<int>(plan.page_size.Quotient(token));
    entry = Guess(args.block_table, piece.sequence.index, column);
    token -= column * static_cast<int>(args.kv_tokens);
    if (args.CheckPage(entry)) return;
  }
  const auto prefetch = [&](const attention::Operand& cache, int num_dims) {
    PrefetchRow(
        static_cast<const char*>(cache.data) + cache.Offset(entry, token, kv_head) * kElementBytes,
        num_dims * kElementBytes);
  };
  prefetch(args.k, args.head_dim);
  prefetch(args.v, args.value_dim);
}

}  // namespace infini::ops::gpu::decode
