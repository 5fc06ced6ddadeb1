// Stores that go past the caches, and so need not first read the line that they replace.

#pragma once

#include <cstdint>

#include "cpu/base/parallel.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace infini::ops::cpu {

// An output of this size would leave the cores' own caches before anything read it. Streaming one
// of 16 or 32 MiB makes `add` 1.4 times as fast on a Xeon with AMX.
inline constexpr std::int64_t kLeastStreamedBytes = std::int64_t{8} << 20;

// How far ahead to prefetch a contiguous input meanwhile.
inline constexpr std::int64_t kReadAheadBytes = 2048;

// These are always inlined, so each CPU level has its own.

// Copies `kBytes`, a power of two, to a multiple of that. Whole lines should be written in turn.
template <int kBytes>
[[gnu::always_inline]] inline void StreamBytes(void* target, const void* source) {
#if defined(__AVX512F__)
  if constexpr (kBytes == 64) {
    return _mm512_stream_si512(static_cast<__m512i*>(target), _mm512_loadu_si512(source));
  }
#endif
#if defined(__AVX2__)
  if constexpr (kBytes == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(target),
                               _mm256_loadu_si256(static_cast<const __m256i*>(source)));
  }
#endif
#if defined(__SSE2__)
  if constexpr (kBytes >= 16) {
#pragma GCC unroll 4
    for (int i = 0; i < kBytes / 16; ++i) {
      _mm_stream_si128(static_cast<__m128i*>(target) + i,
                       _mm_loadu_si128(static_cast<const __m128i*>(source) + i));
    }
    return;
  }
#endif
  __builtin_memcpy(target, source, kBytes);
}

// Orders this thread's streamed lines before its later stores, such as the one that ends a task.
[[gnu::always_inline]] inline void FinishStreaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// The bytes from `address` to the next boundary of a line, or 0 if it is on one.
[[gnu::always_inline]] inline std::int64_t BytesToLine(const void* address) {
  return static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(address) % kCacheLineBytes);
}

}  // namespace infini::ops::cpu
