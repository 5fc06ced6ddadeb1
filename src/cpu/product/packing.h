// Copies parts of a factor, with any strides or format, into the layouts that the blocked method
// reads.

#pragma once

#include <cstdint>

#include "cpu/base/parallel.h"
#include "cpu/base/simd/float8.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/product/method.h"
#include "cpu/product/words.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// The part of `factor` that starts at `line` and `depth` and has at most `max_count` lines.
template <typename T>
Factor Slice(const Factor& factor, int64_t line, int64_t max_count, int64_t depth) {
  Factor slice = factor;
  slice.data = factor.At<T>(line, depth);
  slice.count = Lesser(factor.count - line, max_count);
  slice.first_line += line;
  slice.first_depth += depth;
  return slice;
}

// Part of a line of fp8, with its scales. It prefetches the line that is `lines_ahead`.
inline void DecodeFloat8Line(const LineSource& source, int64_t line, int64_t lines_ahead,
                             int64_t first, int64_t depth, uint32_t* packed) {
  const FactorLines& lines = source.lines;
  const int64_t stride = lines.depth_stride, ahead = lines_ahead * lines.line_stride;
  const auto* const codes =
      static_cast<const Float8E4M3*>(lines.factor.data) + lines.Offset(source.group, line, first);
  for (int64_t begin = 0, end = 0; begin < depth; begin = end) {
    end = Lesser(depth, RoundUp<int64_t>(first + begin + 1, FactorScales::kBlock) - first);
    const float scale = lines.factor.scales.At(source.group, line, first + begin);
    for (int64_t d = begin; d < end; d += kCacheLineBytes) {
      __builtin_prefetch(codes + d * stride + ahead, 0, 2);
    }
    ForEachVector(end - begin, [&](int64_t i, int count) {
      const Vector values = LoadFloat8(codes + (begin + i) * stride, stride, count) * scale;
      StoreWords(packed + begin + i, BitCast<BitVector>(KeepFirst(values, count, 0)));
    });
  }
}

// `PackLines` for an encoded factor. This is where a format without kernels joins the product.
[[gnu::noinline]] inline void DecodeLines(const Factor& factor, int64_t depth, int num_lines,
                                          uint32_t* packed, int64_t stride) {
  const LineSource& source = *factor.encoded;
  for (int i = 0; i < num_lines; ++i, packed += stride) {
    const int64_t line = factor.first_line + i;
    if (i < factor.count && !source.lines.factor.format) {
      DecodeFloat8Line(source, source.first + line, num_lines, factor.first_depth, depth, packed);
      continue;
    }
    for (int64_t d = 0; d < depth; d += kLanes) {
      const Vector values =
          i < factor.count ? source.Decode(line, factor.first_depth + d) : Vector{};
      StoreWords(packed + d, BitCast<BitVector>(values));
    }
  }
}

// Writes `packed[line * stride + word]` for `num_lines` lines. Missing lines, and words up to a
// whole vector, are zero.
template <typename Words>
void PackLines(const Factor factor, int64_t depth, int num_lines, uint32_t* packed,
               int64_t stride) {
  using T = typename Words::Element;
  constexpr int kStep = kLanes * Words::kPerWord;
  if constexpr (Words::kPerWord == 1) {
    if (factor.encoded != nullptr)
      return DecodeLines(Factor(factor), depth, num_lines, packed, stride);
  }
  for (int line = 0; line < num_lines; ++line) {
    uint32_t* target = packed + line * stride;
    int64_t d = 0;
    if (line < factor.count) {
      const T* source = factor.At<T>(line, 0);
      for (; factor.depth_stride == 1 && d + kStep <= depth; d += kStep, target += kLanes) {
        StoreWords(target, Words::Along(source + d, 1, kStep));
      }
      for (; d < depth; d += kStep, target += kLanes) {
        StoreWords(target, Words::Along(factor.At<T>(line, d), factor.depth_stride,
                                        Taken(depth - d, kStep)));
      }
    }
    for (; d < depth; d += kStep, target += kLanes) StoreWords(target, BitVector{});
  }
}

// `PackLanes` for one group of lines that is read along its depth.
template <typename Words>
void PackLanesByTransposing(const Factor group, int64_t depth, uint32_t* packed) {
  using T = typename Words::Element;
  constexpr int kStep = kLanes * Words::kPerWord;
  for (int64_t d = 0; d < depth; d += kStep, packed += kLanes * kLanes) {
    const T* source = group.At<T>(0, d);
    int64_t stride = group.line_stride;
    const bool whole = group.count == kLanes && group.depth_stride == 1 && d + kStep <= depth;
    if (!whole)
      PackLines<Words>(Slice<T>(group, 0, kLanes, d), Lesser(depth - d, kStep), kLanes, packed,
                       kLanes);
    BitVector square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] =
          whole ? Words::Along(source + i * stride, 1, kStep) : LoadWords(packed + i * kLanes);
    }
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) StoreWords(packed + i * kLanes, square[i]);
  }
}

// `PackLanes` for lines that lie side by side in memory.
template <typename Words>
void PackAdjacentLanes(const Factor factor, int64_t depth, uint32_t* packed, int64_t group_stride) {
  using T = typename Words::Element;
  const int64_t padded_depth = RoundUp<int64_t>(depth, kLanes * Words::kPerWord);
  for (int64_t d = 0; d < padded_depth; d += Words::kPerWord, packed += kLanes) {
    ForEachVector(factor.count, [&](int64_t line, int count) {
      const T* next = d + 1 < depth ? factor.At<T>(line, d + 1) : nullptr;
      StoreWords(packed + line / kLanes * group_stride,
                 d < depth ? Words::Across(factor.At<T>(line, d), next, count) : BitVector{});
    });
  }
}

// Puts each line in a lane, with lines and words zero-padded to multiples of `kLanes`:
// `packed[line / kLanes * group_stride + word * kLanes + line % kLanes]`.
template <typename Words>
void PackLanes(const Factor& factor, int64_t depth, uint32_t* packed, int64_t group_stride) {
  if constexpr (requires { &Words::Across; }) {
    if (factor.line_stride == 1 && factor.depth_stride != 1) {
      return PackAdjacentLanes<Words>(factor, depth, packed, group_stride);
    }
  }
  for (int64_t line = 0; line < factor.count; line += kLanes, packed += group_stride) {
    PackLanesByTransposing<Words>(Slice<typename Words::Element>(factor, line, kLanes, 0), depth,
                                  packed);
  }
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
