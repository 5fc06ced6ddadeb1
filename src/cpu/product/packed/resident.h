// The method for packed weights on the vector units, for any number of rows.
//
// A run of a strip's weights is decoded once, with a row in each lane, and stays in registers or L1
// while that run of every row of `a` passes by. So the weights are read in the order they lie in,
// and nothing is summed across lanes. A `Unit` has:
//
//   Run                                  a run of a row of `a`, in the form that it multiplies
//   Prepare(values, count, runs, step)   makes the first `count` of some `FloatRuns` into those
//   kMaxRows                             of a tile
//   kTakes<Decoder>                      whether it can multiply such weights
//   MultiplyOne(weights, run, sums)      adds the products with a `WeightRun` to one row's sums
//   Multiply(weights, rows)              the same for some `RunRows`

#pragma once

#include <cstdint>

#include "cpu/base/kernel.h"
#include "cpu/product/packed/strips.h"
#include "primitives/product/product.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {

using FloatRuns = float[kLanes][kRunColumns];

// One run of each row of `a`, and their sums for one strip.
template <typename Run>
struct RunRows {
  const Run* runs;
  int64_t count;
  float* sums;
  int64_t stride;

  // Calls `step.Add<kRows>(runs, sums, stride)` on as many rows as it can, and goes on to the rest
  // with the next of the sizes. Gives the rows that are left.
  template <int kRows, int... kFewerRows, typename Step>
  INFINI_OPS_SIMD_INLINE RunRows InSteps(const Step& step) const {
    RunRows rest = *this;
    for (; rest.count >= kRows;
         rest.count -= kRows, rest.runs += kRows, rest.sums += kRows * stride) {
      step.template Add<kRows>(rest.runs, rest.sums, stride);
    }
    if constexpr (sizeof...(kFewerRows) > 0) return rest.template InSteps<kFewerRows...>(step);
    return rest;
  }
};

template <typename Unit>
class ResidentWeights {
 public:
  static Method Get(const Product::Args& args) {
    const auto multiply = DispatchFloat(
        args.dtype, [](auto zero) { return &MultiplyAnyLines<Multiply<decltype(zero)>>; });
    const int64_t max_lines = args.m > kFewRows ? kMaxLines : kMaxLinesOfFewRows;
    return {multiply, false, {1, kTileRows, Unit::kMaxRows, max_lines, kNoLimit, kLoadCost}};
  }

 private:
  using Run = typename Unit::Run;
  static constexpr int64_t kFewRows = 16;  // Up to here the speed of memory counts.
  // Each tile prepares its rows anew, which takes about as long as multiplying them by a strip.
  static constexpr int64_t kMaxLines = 1024;
  static constexpr int64_t kMaxLinesOfFewRows = 2048;
  static constexpr int64_t kLoadCost = 64;
  // The runs of a block of the depth stay in L2.
  static constexpr int64_t kBlockBytes = 192 << 10;

  // Three streams read 1.2 times as fast as one on Zen 3, where more are slower, and eight 1.4
  // times on a Xeon. On Zen 5, one with a longer prefetch is up to 1.35 times as fast as eight.
  static ReadAhead ReadAheadFor(int64_t rows) {
    if (rows > kFewRows) return {};
    if (kLanes < 16) return {.streams = 3};
    return PrefersFewStreams() ? ReadAhead{.tiles = 4} : ReadAhead{.streams = 8};
  }

  template <bool kHasOneRow>
  struct Task {
    template <typename Decoder>
    static constexpr bool kTakes = Unit::template kTakes<Decoder>;

    template <typename Decoder>
    [[gnu::flatten]] static void Visit(const TileVisit& visit, const Task& task) {
      const int64_t count = kHasOneRow ? 1 : task.rows.count, stride = task.rows.stride;
      const Run* const runs = task.rows.runs;
      const int64_t first_run = visit.run;
      float* const sums = task.rows.sums + visit.line;
      visit.ForEachRun<Decoder>([&](const WeightRun<Decoder>& weights) {
        const Run* const of_run = runs + (first_run + weights.run) * count;
        if constexpr (kHasOneRow) {
          Unit::MultiplyOne(weights, *of_run, sums);
        } else {
          Unit::Multiply(weights, {of_run, count, sums, stride});
        }
      });
    }

    RunRows<Run> rows;
  };

  template <typename T>
  static void Multiply(const Factor& x, const Factor& y, int64_t depth, float* sums,
                       int64_t stride) {
    for (int64_t i = 0; i < x.count; ++i) {
      __builtin_memset(sums + i * stride, 0, RoundUp<int64_t>(y.count, kTileRows) * sizeof(float));
    }
    const int64_t most = kBlockBytes / (x.count * sizeof(Run)) * kRunColumns;
    const int64_t step = RoundUp<int64_t>(CeilDiv(depth, CeilDiv(depth, most)), kTileColumns);
    const Scratch<Run> runs(step / kRunColumns * x.count);
    for (int64_t begin = 0; begin < depth; begin += step) {
      const int64_t end = Lesser(depth, begin + step);
      for (int64_t i = 0; i < x.count; ++i) {
        Prepare(x.At<T>(i, begin), x.depth_stride, end - begin, &runs[i], x.count);
      }
      const RunRows<Run> rows{runs.data(), x.count, sums, stride};
      if (x.count == 1) {
        VisitTiles({y, begin, end}, ReadAheadFor(1), Task<true>{rows});
      } else {
        VisitTiles({y, begin, end}, ReadAheadFor(x.count), Task<false>{rows});
      }
    }
  }

  template <typename T>
  static void Prepare(const T* row, int64_t stride, int64_t size, Run* runs, int64_t step) {
    constexpr int kBatch = kLanes * kRunColumns;
    for (int64_t first = 0; first < size; first += kBatch, runs += kLanes * step) {
      const int count = Taken(size - first, kBatch);
      alignas(64) FloatRuns values;
      float* const flat = reinterpret_cast<float*>(values);
      if (count == kBatch && stride == 1) {
#pragma GCC unroll 4
        for (int i = 0; i < kBatch; i += kLanes) Store(flat + i, Load(row + first + i));
      } else {
        for (int i = 0; i < kBatch; i += kLanes) {
          Store(flat + i,
                LoadStrided(row + (first + i) * stride, stride, Taken(count - i, kLanes)));
        }
      }
      Unit::Prepare(values, CeilDiv(count, kRunColumns), runs, step);
    }
  }
};

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
