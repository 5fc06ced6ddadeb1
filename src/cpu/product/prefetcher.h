#pragma once

#include <cstdint>

#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// Brings a panel to L2 a few cache lines at a time, between the steps of a multiplication.
class PanelPrefetcher {
 public:
  // The lines that are read side by side. AMX waits for memory, and several streams keep more cache
  // lines in flight: on Emerald Rapids 8 are about 5% faster than 1 or 32.
#if defined(__AMX_TILE__)
  static constexpr int kStreams = 8;
#else
  static constexpr int kStreams = 1;
#endif

  PanelPrefetcher() = default;
  PanelPrefetcher(const void* data, int64_t num_lines, int64_t stride_bytes, int64_t size_bytes,
                  int64_t num_steps)
      : line_(static_cast<const char*>(data)),
        lines_left_(num_lines),
        stride_bytes_(stride_bytes),
        size_bytes_(size_bytes),
        per_step_(
            CeilDiv(CeilDiv<int64_t>(num_lines, kStreams) * CeilDiv(size_bytes, kCacheLineBytes),
                    num_steps)) {}

  INFINI_OPS_SIMD_INLINE void Step() {
    for (int64_t i = 0; i < per_step_ && lines_left_ > 0; ++i) {
#pragma GCC unroll 8
      for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(line_ + s * stride_bytes_ + offset_, 0, 2);
      }
      offset_ += kCacheLineBytes;
      if (offset_ >= size_bytes_) {
        offset_ = 0;
        line_ += kStreams * stride_bytes_;
        lines_left_ -= kStreams;
      }
    }
  }

 private:
  const char* line_ = nullptr;
  int64_t offset_ = 0;
  int64_t lines_left_ = 0;
  int64_t stride_bytes_ = 0;
  int64_t size_bytes_ = 0;
  int64_t per_step_ = 0;
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
