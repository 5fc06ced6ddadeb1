#include "cpu/base/parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <fstream>
#include <sstream>
#include <string>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace infini::ops::cpu {
namespace {

// Starting a region costs 1 to 3 µs, about what one core needs to read this many elements.
constexpr int64_t kMinElementsPerThread = 16384;

// Finds a fork that happened before this library was loaded, when the parent may already have run
// OpenMP through another library. The ninth field of Linux's `stat` holds the process flags.
bool ForkedWithoutExec() {
  constexpr uint64_t kForkNoExecFlag = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream after_name(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) after_name >> skipped;
  uint64_t flags = 0;
  after_name >> flags;
  return (flags & kForkNoExecFlag) != 0;
}

// In a forked child libgomp waits for ever for the parent's threads.
bool in_forked_child = [] {
  pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
  return ForkedWithoutExec();
}();

// A body and what it captures lie in the caller's nearest frames, which another core has just
// written. Fetching them at once, not one reference after another, saves 0.8 µs a call on Sapphire
// Rapids.
[[gnu::always_inline]] inline void PrefetchCaptures(const void* body) {
  constexpr int kFrameBytes = 1536;
  for (int offset = 0; offset < kFrameBytes; offset += kCacheLineBytes) {
    __builtin_prefetch(static_cast<const char*>(body) + offset);
  }
}

}  // namespace

int MaxThreads() {
#if defined(_OPENMP)
  if (!in_forked_child && omp_in_parallel() == 0) return omp_get_max_threads();
#endif
  return 1;
}

int64_t GrainFor(int64_t elements_per_item) {
  return std::max<int64_t>(1, kMinElementsPerThread / std::max<int64_t>(1, elements_per_item));
}

namespace parallel_detail {

void RunOnThreads(int64_t max_threads, Callback callback, const void* body) {
  if (max_threads <= 1 || MaxThreads() == 1) return callback(body, 0, 1);
#if defined(_OPENMP)
  std::atomic_flag failed;
  std::exception_ptr error;
  // Always the whole team: libgomp ends and restarts threads when the size of a team changes.
#pragma omp parallel
  {
    PrefetchCaptures(body);
    const int64_t num_threads = std::min<int64_t>(max_threads, omp_get_num_threads());
    const int thread = omp_get_thread_num();
    try {
      if (thread < num_threads) callback(body, thread, num_threads);
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
#endif
}

void RunRanges(int64_t count, int64_t grain, Callback callback, const void* body) {
  if (count / 2 < grain) return callback(body, 0, count);
  ParallelRun(count / std::max<int64_t>(1, grain), [=](int64_t thread, int64_t num_threads) {
    const int64_t share = count / num_threads;
    const int64_t extra = count % num_threads;
    const int64_t begin = thread * share + std::min(thread, extra);
    callback(body, begin, begin + share + (thread < extra ? 1 : 0));
  });
}

void RunChunks(int64_t count, int64_t chunk, Callback callback, const void* body) {
  chunk = std::clamp<int64_t>(chunk, 1, count);
  const int64_t num_chunks = (count + chunk - 1) / chunk;
  std::atomic<int64_t> dealt = 0;
  // A thread's first chunk is fixed, so that one chunk each costs no contention.
  ParallelRun(num_chunks, [&](int thread, int num_threads) {
    for (int64_t index = thread; index < num_chunks; index = num_threads + dealt++) {
      callback(body, index * chunk, std::min(count, (index + 1) * chunk));
      if (num_chunks == num_threads) break;
    }
  });
}

}  // namespace parallel_detail
}  // namespace infini::ops::cpu
