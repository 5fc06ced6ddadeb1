// The method for many rows, and for any strides or format.
//
// A block of `y` is packed with one line in each lane and stays in L2. Panels of `x` pass by it,
// each copied to L1 while the next is prefetched. `x` is the larger factor, usually the weights,
// which are thus read once, in the order they lie in, and never transposed. A `Unit` multiplies one
// panel by one or two vectors of lanes: `VectorUnit` below, or AMX.

#pragma once

#include <cstdint>

#include "cpu/base/scratch.h"
#include "cpu/product/method.h"
#include "cpu/product/packing.h"
#include "cpu/product/prefetcher.h"
#include "cpu/product/spare_lines.h"
#include "primitives/product/product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

// What a unit multiplies. Strides count words.
struct PanelProduct {
  const uint32_t* x;
  int64_t x_stride;  // Between lines.
  const uint32_t* y;
  int64_t y_stride;  // Between vectors of lanes.
  int64_t num_words;
  float* sums;
  int64_t sums_stride;
  bool accumulate;  // Add to `sums`, rather than set them.
};

// Broadcasts each word of `x` against vectors of `y`, with all sums in registers.
template <typename WordFormat>
struct VectorUnit {
  using Words = WordFormat;
  static constexpr int kPanelLines = kLanes == 16 ? 12 : 6;
  static constexpr int kPanelWords = 256;
  static constexpr int kPanelWordsOfFewLanes = kPanelWords;
  // The padding keeps the lines of a panel out of each other's cache sets.
  static constexpr int kPanelStride = kPanelWords + 16;
  static constexpr int kWordsPerStep = 4;
  static constexpr bool kReadsInPlace = false;
  static constexpr int64_t kMaxLanes = kLanes == 16 ? 512 : 256;
  static constexpr int64_t kBlockWords = kMaxLanes * kPanelWords;
  static constexpr int64_t kMaxSums = kMaxLanes * 384;
  static constexpr int64_t kLoadCost = kLanes * 2;

  INFINI_OPS_SIMD_INLINE static BitVector Spread(const uint32_t* word) {
    // As a float, the broadcast can become part of the multiply-add.
    if constexpr (Words::kPerWord == 1) return BitCast<BitVector>(Broadcast(BitCast<float>(*word)));
    return BitVector{} + *word;
  }

  template <int kVectors>
  [[gnu::noinline]] static void Multiply(const PanelProduct& product, PanelPrefetcher& shared) {
    PanelPrefetcher prefetcher = shared;  // A copy can live in registers.
    Vector sums[kPanelLines][kVectors] = {};
    const uint32_t* y = product.y;
    const int64_t y_stride = product.y_stride;
    for (const uint32_t *x = product.x, *end = x + product.num_words; x < end;) {
      prefetcher.Step();
#pragma GCC unroll 1
      for (int word = 0; word < kWordsPerStep; ++word, ++x, y += kLanes) {
#pragma GCC unroll 12
        for (int i = 0; i < kPanelLines; ++i) {
#pragma GCC unroll 2
          for (int v = 0; v < kVectors; ++v) {
            sums[i][v] =
                Words::Dot(LoadWords(y + v * y_stride), Spread(x + i * kPanelStride), sums[i][v]);
          }
        }
      }
    }
    shared = prefetcher;
    const PanelProduct out = product;
#pragma GCC unroll 12
    for (int i = 0; i < kPanelLines; ++i) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        float* target = out.sums + i * out.sums_stride + v * kLanes;
        Store(target, out.accumulate ? Words::Add(Load(target), sums[i][v]) : sums[i][v]);
      }
    }
  }
};

template <typename Unit>
class Blocked {
 public:
  // With `a`, which has `m` rows, in the lanes.
  static constexpr Method Swapped(int64_t m, bool is_ragged) {
    // Few rows cost little to pack again, and small tiles even out the threads. Ragged groups are
    // many, and theirs are up to 1.1 times as fast at the larger size, on Zen 3 and Emerald Rapids.
    const int64_t max_lines = m > 64 ? kNoLimit : is_ragged ? 768 : 192;
    return {
        Multiply,
        true,
        {kLanes, Unit::kPanelLines, Unit::kMaxLanes, max_lines, Unit::kMaxSums, Unit::kLoadCost}};
  }

  // With `b` in the lanes.
  static constexpr Method Straight() {
    constexpr int64_t kMaxLines = 2 * Unit::kMaxSums / Unit::kMaxLanes;
    return {
        Multiply,
        false,
        {Unit::kPanelLines, kLanes, kMaxLines, Unit::kMaxLanes, Unit::kMaxSums, Unit::kLoadCost}};
  }

 private:
  using Words = typename Unit::Words;
  using T = typename Words::Element;
  using Spare = SpareLines<Unit>;

  // Panels are of equal depth: a shallow last one would have no time to prefetch the next.
  static int64_t PanelDepth(int64_t depth, int64_t num_lanes) {
    const int64_t most =
        (num_lanes <= 64 ? Unit::kPanelWordsOfFewLanes : Unit::kPanelWords) * Words::kPerWord;
    return RoundUp<int64_t>(CeilDiv(depth, CeilDiv(depth, most)), kLanes * Words::kPerWord);
  }

  static void Multiply(const Factor& x, const Factor& y, int64_t depth, float* sums,
                       int64_t stride) {
    [[maybe_unused]] const Unit unit;  // AMX is configured while it lives.
    // The fewer lanes there are, the deeper a block can be, and the longer the runs read from `x`.
    const int64_t num_lanes = RoundUp<int64_t>(y.count, kLanes);
    const int64_t step = PanelDepth(depth, num_lanes);
    const int64_t block_depth =
        Lesser(CeilDiv(depth, step),
               CeilDiv(Unit::kBlockWords * Words::kPerWord / step, num_lanes)) *
        step;
    const int64_t y_stride = (block_depth / Words::kPerWord + 1) * kLanes;
    const Scratch<uint32_t> block(num_lanes / kLanes * y_stride);
    const Scratch<uint32_t> panel(Unit::kPanelLines * Unit::kPanelStride);
    const int64_t in_lanes = y.count - Spare::CountAmong(y.count);
    const Spare spare(y.count - in_lanes, block_depth);
    const int64_t steps_per_panel =
        CeilDiv<int64_t>(in_lanes, 2 * kLanes) *
            CeilDiv<int64_t>(step, Unit::kWordsPerStep * Words::kPerWord) +
        spare.CountSteps(step);

    for (int64_t begin = 0; begin < depth; begin += block_depth) {
      const int64_t end = Lesser(depth, begin + block_depth);
      PackLanes<Words>(Slice<T>(y, 0, in_lanes, begin), end - begin, block.data(), y_stride);
      if constexpr (Spare::kIsPossible) {
        spare.Pack(Slice<T>(y, in_lanes, y.count, begin), end - begin);
      }
      for (int64_t line = 0; line < x.count; line += Unit::kPanelLines) {
        for (int64_t d = begin; d < end; d += step) {
          const bool last = d + step >= end;
          const int64_t next_line = last ? line + Unit::kPanelLines : line;
          const int64_t next = last ? begin : d + step;
          PanelPrefetcher prefetcher =
              Prefetcher(x, next_line, next, Lesser(end - next, step), steps_per_panel);
          const int64_t panel_depth = Lesser(end - d, step);
          PanelProduct product{.x = panel.data(),
                               .x_stride = Unit::kPanelStride,
                               .y = block.data() + (d - begin) / Words::kPerWord * kLanes,
                               .y_stride = y_stride,
                               .num_words = CeilDiv<int64_t>(panel_depth, Words::kPerWord),
                               .sums = sums + line * stride,
                               .sums_stride = stride,
                               .accumulate = d > 0};
          const Factor lines = Slice<T>(x, line, Unit::kPanelLines, d);
          if (CanReadInPlace(lines, panel_depth)) {
            product.x = static_cast<const uint32_t*>(lines.data);
            product.x_stride = lines.line_stride / Words::kPerWord;
          } else {
            PackLines<Words>(lines, panel_depth, Unit::kPanelLines, panel.data(),
                             Unit::kPanelStride);
          }
          MultiplyPanel(product, in_lanes, prefetcher);
          if constexpr (Spare::kIsPossible) {
            spare.Multiply(panel.data(), d - begin, panel_depth, prefetcher);
          }
        }
        spare.Finish(sums + line * stride + in_lanes, stride, begin > 0);
      }
    }
  }

  static bool CanReadInPlace(const Factor& lines, int64_t depth) {
    return Unit::kReadsInPlace && lines.count == Unit::kPanelLines && lines.depth_stride == 1 &&
           lines.line_stride % Words::kPerWord == 0 &&
           depth % (Unit::kWordsPerStep * Words::kPerWord) == 0;
  }

  static PanelPrefetcher Prefetcher(const Factor& x, int64_t line, int64_t begin, int64_t depth,
                                    int64_t num_steps) {
    if (line >= x.count || x.depth_stride != 1) return {};
    constexpr int64_t kSize = sizeof(T);
    return {x.At<T>(line, begin), Lesser(x.count - line, Unit::kPanelLines), x.line_stride * kSize,
            depth * kSize, num_steps};
  }

  static void MultiplyPanel(PanelProduct product, int64_t num_lanes, PanelPrefetcher& prefetcher) {
    for (; num_lanes > kLanes; num_lanes -= 2 * kLanes) {
      Unit::template Multiply<2>(product, prefetcher);
      product.y += 2 * product.y_stride;
      product.sums += 2 * kLanes;
    }
    if (num_lanes > 0) Unit::template Multiply<1>(product, prefetcher);
  }
};

// The blocked method for these factors. One that is not dense in depth goes in the lanes, since
// panels would have to gather it; otherwise the smaller one does.
template <typename Unit>
Method BlockedFor(const Product::Args& args) {
  const bool dense_a = args.a.IsEncoded() || args.a.column_stride == 1;
  const bool dense_b = args.b.IsEncoded() || args.b.row_stride == 1;
  const bool swaps = dense_a == dense_b ? args.m <= args.n : dense_b;
  return swaps ? Blocked<Unit>::Swapped(args.m, args.groups.is_ragged) : Blocked<Unit>::Straight();
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
