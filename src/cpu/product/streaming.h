// Methods for a few rows of `a`, where reading `b` once is the whole cost. Nothing is packed.

#pragma once

#include <cstdint>

#include "cpu/product/method.h"
#include "cpu/product/words.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

inline constexpr int kMaxStreamingRows = 4;

/// Dot products, for factors that are both dense in depth, as in `linear`.
template <typename Words>
class DotProducts {
 public:
  static constexpr Method Get() {
    return {Multiply, false, {kMaxStreamingRows, 8, kMaxStreamingRows, 4096, kNoLimit, 8}};
  }

 private:
  using T = typename Words::Element;
  static constexpr int kStep = kLanes * Words::kPerWord;
  // `y` is cut into this many ranges that are read side by side, each from start to end. The
  // hardware prefetches each stream, so more of them keep more cache lines in flight.
  static constexpr int kStreams = 4;
  static constexpr int kPrefetchBytes = 1024;
  // As many lines of `x` as the registers hold sums for.
  static constexpr int kGroup = kLanes == 16 ? 4 : 2;

  static void Multiply(const Factor& x, const Factor& y, int64_t depth, float* sums,
                       int64_t stride) {
    const int64_t per_stream = CeilDiv<int64_t>(y.count, kStreams);
    for (int64_t first = 0; first < per_stream; ++first) {
      int64_t lines[kStreams];
      // A stream that has run out repeats the last line.
      for (int s = 0; s < kStreams; ++s) lines[s] = Lesser(first + s * per_stream, y.count - 1);
      for (int64_t i = 0; i < x.count; i += kGroup) {
        MultiplyGroup<kGroup>(x, i, y, lines, depth, sums + i * stride, stride);
      }
    }
  }

  template <int kCount>
  INFINI_OPS_SIMD_INLINE static void MultiplyGroup(const Factor& x, int64_t first, const Factor& y,
                                                   const int64_t (&lines)[kStreams], int64_t depth,
                                                   float* sums, int64_t stride) {
    if constexpr (kCount > 1) {
      if (x.count - first < kCount) {
        return MultiplyGroup<kCount - 1>(x, first, y, lines, depth, sums, stride);
      }
    }
    const T* x_lines = x.At<T>(first, 0);
    const T* y_lines[kStreams];
    for (int s = 0; s < kStreams; ++s) y_lines[s] = y.At<T>(lines[s], 0);

    const int64_t whole = depth / kStep * kStep;
    Vector partial[kCount][kStreams] = {};
    for (int64_t d = 0; d < whole; d += kStep) {
#pragma GCC unroll 16
      for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(y_lines[s] + d + kPrefetchBytes / sizeof(T), 0, 3);
        const BitVector y_words = Words::Along(y_lines[s] + d, 1, kStep);
#pragma GCC unroll 4
        for (int i = 0; i < kCount; ++i) {
          const BitVector x_words = Words::Along(x_lines + i * x.line_stride + d, 1, kStep);
          partial[i][s] = Words::Dot(x_words, y_words, partial[i][s]);
        }
      }
    }
#pragma GCC unroll 16
    for (int s = 0; s < kStreams; ++s) {
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        sums[i * stride + lines[s]] = Reduce<Words::Add>(partial[i][s]);
      }
    }
    if (whole < depth) AddTails(x, first, kCount, y, lines, whole, depth, sums, stride);
  }

  [[gnu::noinline]] static void AddTails(const Factor& x, int64_t first, int count, const Factor& y,
                                         const int64_t (&lines)[kStreams], int64_t begin,
                                         int64_t end, float* sums, int64_t stride) {
    const int size = static_cast<int>(end - begin);
    for (int s = 0; s < kStreams && (s == 0 || lines[s] != lines[s - 1]); ++s) {
      const BitVector y_words = Words::Along(y.At<T>(lines[s], begin), 1, size);
      for (int i = 0; i < count; ++i) {
        float& sum = sums[i * stride + lines[s]];
        const BitVector x_words = Words::Along(x.At<T>(first + i, begin), 1, size);
        sum = Reduce<Words::Add>(Words::Dot(x_words, y_words, Vector{sum}));
      }
    }
  }
};

/// Sums of scaled rows, for a row-major `b`.
template <typename T>
class ScaledRows {
 public:
  static constexpr Method Get() {
    return {Multiply, false, {kMaxStreamingRows, 64, kMaxStreamingRows, 2048, kNoLimit, 8}};
  }

 private:
  static constexpr int kStreams = 8;

  static void Multiply(const Factor& x, const Factor& y, int64_t depth, float* sums,
                       int64_t stride) {
    for (int64_t i = 0; i < x.count; ++i) {
      for (int64_t j = 0; j < y.count; j += kLanes) Store(sums + i * stride + j, Vector{});
    }
    int64_t d = 0;
    for (; d + kStreams <= depth; d += kStreams) AddRows<kStreams>(x, y, d, sums, stride);
    for (; d < depth; ++d) AddRows<1>(x, y, d, sums, stride);
  }

  template <int kCount>
  static void AddRows(const Factor& x, const Factor& y, int64_t first, float* sums,
                      int64_t stride) {
    const T* rows = y.At<T>(0, first);
    const int64_t row_stride = y.depth_stride;
    for (int64_t i = 0; i < x.count; ++i, sums += stride) {
      Vector scales[kCount];
      for (int s = 0; s < kCount; ++s) scales[s] = Broadcast(ToFloat(*x.At<T>(i, first + s)));
      ForEachVector(y.count, [&](int64_t j, int count) {
        Vector sum{};
#pragma GCC unroll 8
        for (int s = 0; s < kCount; ++s) {
          __builtin_prefetch(rows + (s + kCount) * row_stride + j, 0, 2);
          sum = Fma(scales[s], LoadPartial(rows + s * row_stride + j, count), sum);
        }
        Store(sums + j, Load(sums + j) + sum);
      });
    }
  }
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
