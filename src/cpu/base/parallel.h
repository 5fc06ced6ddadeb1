// Threads for CPU kernels. Each call is one OpenMP region, on the pool that PyTorch uses too. Small
// work, nested calls and everything in a forked child run on the calling thread. An exception
// thrown by a body is rethrown to the caller.

#pragma once

#include <cstdint>

#include "cpu/base/scratch.h"  // IWYU pragma: export

namespace infini::ops::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

// The most threads that a call from this thread would use.
int MaxThreads();

// The `grain` for items that each cost about as much as reading `elements_per_item` elements.
int64_t GrainFor(int64_t elements_per_item);

namespace parallel_detail {

using Callback = void (*)(const void* body, int64_t first, int64_t second);

template <typename Body, typename Index>
void Call(const void* body, int64_t first, int64_t second) {
  (*static_cast<const Body*>(body))(static_cast<Index>(first), static_cast<Index>(second));
}

void RunOnThreads(int64_t max_threads, Callback callback, const void* body);
void RunRanges(int64_t count, int64_t grain, Callback callback, const void* body);
void RunChunks(int64_t count, int64_t chunk, Callback callback, const void* body);

}  // namespace parallel_detail

// Calls `body(begin, end)` on up to `MaxThreads()` equal ranges of at least `grain` items that
// together cover `[0, count)`.
template <typename Body>
void ParallelFor(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  parallel_detail::RunRanges(count, grain, parallel_detail::Call<Body, int64_t>, &body);
}

// Calls `body(begin, end)` on ranges of at most `chunk` items, dealt in order to whichever thread
// is free. For items of unequal cost.
template <typename Body>
void ParallelForDynamic(int64_t count, int64_t chunk, const Body& body) {
  if (count <= 0) return;
  parallel_detail::RunChunks(count, chunk, parallel_detail::Call<Body, int64_t>, &body);
}

// `ParallelFor`, unless there are many grains for each thread: cores do not get equal shares of
// the memory bandwidth, and dealing a large job in parts is 1.1 to 1.3 times as fast on a shared
// Xeon.
template <typename Body>
void ParallelForBalanced(int64_t count, int64_t grain, const Body& body) {
  constexpr int64_t kGrainsPerPart = 4;
  constexpr int64_t kLeastGrainsPerThread = 16;
  const int64_t threads = count < kLeastGrainsPerThread * grain ? 1 : MaxThreads();
  if (threads > 1 && count >= kLeastGrainsPerThread * grain * threads) {
    ParallelForDynamic(count, kGrainsPerPart * grain, body);
  } else {
    ParallelFor(count, grain, body);
  }
}

// Calls `body(share, num_shares)` for each of 1 to `max_threads` shares. On a busy machine one
// thread runs several in turn, so a share must never wait for another.
template <typename Body>
void ParallelRun(int64_t max_threads, const Body& body) {
  parallel_detail::RunOnThreads(max_threads, parallel_detail::Call<Body, int>, &body);
}

}  // namespace infini::ops::cpu
