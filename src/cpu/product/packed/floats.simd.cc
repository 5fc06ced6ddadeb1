// Products with packed weights in fp32: each weight is decoded exactly, and the input is not
// rounded.

#include "cpu/base/kernel.h"
#include "cpu/product/driver.h"
#include "cpu/product/packed/resident.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

class FloatUnit {
 public:
  struct Run {
    float values[kRunColumns];
  };

  static constexpr int kMaxRows = 132;

  template <typename Decoder>
  static constexpr bool kTakes = true;

  static void Prepare(const FloatRuns& values, int count, Run* runs, int64_t step) {
    for (int i = 0; i < count; ++i) __builtin_memcpy(runs + i * step, values[i], sizeof(Run));
  }

  template <typename Decoder>
  INFINI_OPS_SIMD_INLINE static void MultiplyOne(const WeightRun<Decoder>& weights, const Run& run,
                                                 float* sums) {
    for (int first = 0; first < kSlices; first += kVectors) {
      constexpr int kChains = kQuadColumns / kVectors;
      Vector partial[kVectors][kChains] = {};
#pragma GCC unroll 8
      for (int quad = 0; quad < kRunQuads; ++quad) {
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          Vector decoded[kQuadColumns];
          weights.Decode(first + v, quad, decoded);
#pragma GCC unroll 4
          for (int i = 0; i < kQuadColumns; ++i) {
            Vector& sum = partial[v][i % kChains];
            sum = Fma(decoded[i], Broadcast(run.values[quad * kQuadColumns + i]), sum);
          }
        }
      }
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 4
        for (int i = 1; i < kChains; ++i) partial[v][0] += partial[v][i];
        float* const target = sums + (first + v) * kLanes;
        Store(target, Load(target) + partial[v][0]);
      }
    }
  }

  template <typename Decoder>
  INFINI_OPS_SIMD_INLINE static void Multiply(const WeightRun<Decoder>& weights,
                                              RunRows<Run> rows) {
    for (int first = 0; first < kSlices; first += kVectors, rows.sums += kVectors * kLanes) {
      Panel panel;
#pragma GCC unroll 1
      for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 8
        for (int quad = 0; quad < kRunQuads; ++quad) {
          weights.Decode(first + v, quad, panel.weights[quad][v]);
        }
      }
      panel.MultiplyRows(rows);
    }
  }

 private:
  static constexpr int kVectors = kSlices < 2 ? kSlices : 2;

  // Decoded weights, which all layouts multiply with the same code.
  struct Panel {
    [[gnu::noinline]] void MultiplyRows(const RunRows<Run>& rows) const {
      rows.InSteps<12 / kVectors, 4, 2, 1>(*this);
    }

    template <int kRows>
    INFINI_OPS_SIMD_INLINE void Add(const Run* runs, float* sums, int64_t stride) const {
      Vector partial[kRows][kVectors] = {};
#pragma GCC unroll 1
      for (int quad = 0; quad < kRunQuads; ++quad) {
#pragma GCC unroll 4
        for (int j = 0; j < kQuadColumns; ++j) {
#pragma GCC unroll 12
          for (int i = 0; i < kRows; ++i) {
            const Vector x = Broadcast(runs[i].values[quad * kQuadColumns + j]);
#pragma GCC unroll 2
            for (int v = 0; v < kVectors; ++v)
              partial[i][v] = Fma(weights[quad][v][j], x, partial[i][v]);
          }
        }
      }
#pragma GCC unroll 12
      for (int i = 0; i < kRows; ++i, sums += stride) {
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v)
          Store(sums + v * kLanes, Load(sums + v * kLanes) + partial[i][v]);
      }
    }

    Vector weights[kRunQuads][kVectors][kQuadColumns];
  };
};

bool MultiplyPackedInFloats(const Context& /*context*/, const Product::Args& args) {
  if (!args.b.format) return false;
  RunProduct(&ResidentWeights<FloatUnit>::Get, args);
  return true;
}

INFINI_OPS_CPU_KERNEL(Product, MultiplyPackedInFloats,
                      Features(kFloats, kDecoderLayouts, kDrivenFeatures), /*priority=*/3);

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
