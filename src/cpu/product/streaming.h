// Methods for a few rows of `a`, where reading `b` once is the whole cost. Nothing is packed.

#pragma once

#include <cstdint>

#include "cpu/base/kernel.h"
#include "cpu/product/method.h"
#include "cpu/product/words.h"
#include "primitives/product/product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// Dot products, for factors that are both dense in depth, as in `linear`.
template <typename Words>
class DotProducts {
 public:
  static constexpr int kMaxRows = 8;

  static Method Get(int64_t depth) {
    const int64_t max_lines = Lesser(kTileBytes / (depth * sizeof(T) + 1) + 8, 4096);
    return {Multiply, false, {kMaxRows, 8, kMaxRows, max_lines, kNoLimit, 8}};
  }

 private:
  using T = typename Words::Element;
  static constexpr int kStep = kLanes * Words::kPerWord;
  // Cores do not get equal shares of the memory bandwidth, so a large product is dealt in parts:
  // 15% faster than one part a thread on a shared Sapphire Rapids.
  static constexpr int64_t kTileBytes = 256 * 1024;
  // 512 reads 13% faster than 1024 on Zen 3, and up to 3% slower on Emerald Rapids.
  static constexpr int kPrefetchBytes = kLanes == 16 ? 1024 : 512;

  // `y` is cut into ranges that are read side by side, each from start to end. The hardware
  // prefetches each such stream, so more of them keep more cache lines in flight: 8 read 10% faster
  // than 4 on Sapphire Rapids. Their number is limited by the registers that hold the sums.
  static constexpr int StreamsFor(int rows) {
    constexpr int kMaxSums = kLanes == 16 ? 24 : 10;
    return kMaxSums / rows < 8 ? kMaxSums / rows : 8;
  }

  static void Multiply(const Factor& x, const Factor& y, int64_t depth, float* sums,
                       int64_t stride) {
    const int64_t whole = depth / kStep * kStep;
    // On Zen 5, four streams read small experts 1.2 times as fast as eight. Large matrices tie.
    if (kLanes == 16 && x.count == 1 && PrefersFewStreams()) {
      MultiplyRows<1, 4>(x, y, whole, sums, stride);
    } else {
      MultiplyRows<kMaxRows>(x, y, whole, sums, stride);
    }
    if (whole < depth) AddTails(x, y, whole, static_cast<int>(depth - whole), sums, stride);
  }

  template <int kRows, int kStreams = StreamsFor(kRows)>
  [[gnu::noinline]] static void MultiplyRows(const Factor& x, const Factor& y, int64_t depth,
                                             float* sums, int64_t stride) {
    if constexpr (kRows > 1) {
      if (x.count < kRows) return MultiplyRows<kRows - 1>(x, y, depth, sums, stride);
    }
    const int64_t per_stream = CeilDiv<int64_t>(y.count, kStreams);
    for (int64_t first = 0; first < per_stream; ++first) {
      // A stream that has run out repeats the last line.
      const auto line = [&](int s) { return Lesser(first + s * per_stream, y.count - 1); };
      const T* y_lines[kStreams];
      for (int s = 0; s < kStreams; ++s) y_lines[s] = y.At<T>(line(s), 0);

      Vector partial[kRows][kStreams] = {};
      for (int64_t d = 0; d < depth; d += kStep) {
#pragma GCC unroll 16
        for (int s = 0; s < kStreams; ++s) {
          __builtin_prefetch(y_lines[s] + d + kPrefetchBytes / sizeof(T), 0, 2);
          const BitVector y_words = Words::Along(y_lines[s] + d, 1, kStep);
#pragma GCC unroll 8
          for (int i = 0; i < kRows; ++i) {
            const BitVector x_words = Words::Along(x.At<T>(i, 0) + d, 1, kStep);
            partial[i][s] = Words::Dot(x_words, y_words, partial[i][s]);
          }
        }
      }
#pragma GCC unroll 16
      for (int s = 0; s < kStreams; ++s) {
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i)
          sums[i * stride + line(s)] = Reduce<Words::Add>(partial[i][s]);
      }
    }
  }

  static void AddTails(const Factor& x, const Factor& y, int64_t begin, int size, float* sums,
                       int64_t stride) {
    BitVector x_words[kMaxRows];
    for (int i = 0; i < x.count; ++i) x_words[i] = Words::Along(x.At<T>(i, begin), 1, size);
    for (int64_t j = 0; j < y.count; ++j) {
      const BitVector y_words = Words::Along(y.At<T>(j, begin), 1, size);
      for (int i = 0; i < x.count; ++i) {
        float& sum = sums[i * stride + j];
        sum = Reduce<Words::Add>(Words::Dot(x_words[i], y_words, Vector{sum}));
      }
    }
  }
};

template <typename Words>
bool SuitsDotProducts(const Product::Args& args) {
  return args.m <= DotProducts<Words>::kMaxRows && args.a.column_stride == 1 &&
         args.b.row_stride == 1;
}

// Sums of scaled rows, for a row-major `b`.
template <typename T>
class ScaledRows {
 public:
  static constexpr int kMaxRows = 4;

  static constexpr Method Get() {
    return {Multiply, false, {kMaxRows, 64, kMaxRows, 2048, kNoLimit, 8}};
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
