// The last lines of the blocked method's `y`, where they would leave many lanes empty. They meet
// each fp32 panel as dot products along the depth, which cost in proportion to their number.

#pragma once

#include <cstdint>

#include "cpu/base/scratch.h"
#include "cpu/product/method.h"
#include "cpu/product/packing.h"
#include "cpu/product/prefetcher.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

template <typename Unit>
class SpareLines {
 public:
  static constexpr bool kIsPossible = Unit::Words::kPerWord == 1;

  // How many of `lines` are better left out of the lanes. Each costs 1.4 lanes on Zen 3.
  static int64_t CountAmong(int64_t lines) {
    const int64_t rest = lines % kLanes;
    return kIsPossible && rest <= kLanes / 2 ? rest : 0;
  }

  SpareLines(int64_t count, int64_t block_depth)
      : count_(count),
        stride_(block_depth + kLanes),
        words_(count * stride_),
        partial_(count * kPanelLines) {}

  // The steps that `Multiply` takes with its prefetcher.
  int64_t CountSteps(int64_t depth) const {
    return CeilDiv<int64_t>(count_, 2) * CeilDiv<int64_t>(depth, kLanes * kVectorsPerStep);
  }

  // Takes a block of the lines.
  void Pack(const Factor& lines, int64_t depth) const {
    PackLines<Words>(lines, depth, static_cast<int>(count_), words_.data(), stride_);
  }

  // Adds the products with a panel that begins `offset` into the block. One at 0 starts the sums.
  void Multiply(const uint32_t* panel, int64_t offset, int64_t depth,
                PanelPrefetcher& prefetcher) const {
    int64_t line = 0;
    for (; line + 2 <= count_; line += 2) MultiplyLines<2>(panel, line, offset, depth, prefetcher);
    if (line < count_) MultiplyLines<1>(panel, line, offset, depth, prefetcher);
  }

  // After the last panel of a block: sets or adds to `sums[panel's line * stride + line]`.
  void Finish(float* sums, int64_t stride, bool accumulate) const {
    for (int64_t line = 0; line < count_; ++line) {
      for (int i = 0; i < kPanelLines; ++i) {
        float& sum = sums[i * stride + line];
        sum = (accumulate ? sum : 0) + ReduceSum(partial_[line * kPanelLines + i]);
      }
    }
  }

 private:
  using Words = typename Unit::Words;
  static constexpr int kPanelLines = Unit::kPanelLines;
  static constexpr int kVectorsPerStep = 4;

  template <int kCount>
  [[gnu::noinline]] void MultiplyLines(const uint32_t* panel, int64_t first, int64_t offset,
                                       int64_t depth, PanelPrefetcher& shared) const {
    PanelPrefetcher prefetcher = shared;  // A copy can live in registers.
    Vector* const partial = &partial_[first * kPanelLines];
    const uint32_t* const lines = &words_[first * stride_ + offset];
    const int64_t stride = stride_;
    Vector sums[kCount * kPanelLines];
#pragma GCC unroll 24
    for (int i = 0; i < kCount * kPanelLines; ++i) sums[i] = offset > 0 ? partial[i] : Vector{};
    for (int64_t d = 0; d < depth;) {
      prefetcher.Step();
#pragma GCC unroll 1
      for (const int64_t end = Lesser(depth, d + kVectorsPerStep * kLanes); d < end; d += kLanes) {
#pragma GCC unroll 12
        for (int i = 0; i < kPanelLines; ++i) {
          const BitVector x = LoadWords(panel + i * Unit::kPanelStride + d);
#pragma GCC unroll 2
          for (int j = 0; j < kCount; ++j) {
            Vector& sum = sums[j * kPanelLines + i];
            sum = Words::Dot(LoadWords(lines + j * stride + d), x, sum);
          }
        }
      }
    }
    shared = prefetcher;
#pragma GCC unroll 24
    for (int i = 0; i < kCount * kPanelLines; ++i) partial[i] = sums[i];
  }

  const int64_t count_;
  const int64_t stride_;  // Of `words_`.
  const Scratch<uint32_t> words_;
  const Scratch<Vector> partial_;  // For each line and each line of the panel.
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
