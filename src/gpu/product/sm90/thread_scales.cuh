#pragma once

// The scales of one thread's accumulators, held in registers. Each class is loaded from two
// functions, of a row within the warp's 16 and of a column, and then scales sum `i` and adds it.

#include "gpu/base/sm80/accumulator.cuh"

namespace infini::ops::gpu {

// Any scale for each row and each of `kColumns`. A sum takes two instructions.
template <int kColumns>
class LineScales {
 public:
  template <typename OfRow, typename OfColumn>
  __device__ __forceinline__ void Load(OfRow of_row, OfColumn of_column) {
#pragma unroll
    for (int i = 0; i < 2; ++i) rows_[i] = of_row(AccumulatorRow(2 * i));
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      columns_[i] = of_column(AccumulatorColumn(2 * i - i % 2));
  }

  __device__ __forceinline__ float Add(int i, float sum, float addend) const {
    return fmaf(sum * rows_[i / 2 % 2], columns_[i / 4 * 2 + i % 2], addend);
  }

 private:
  float rows_[2];
  float columns_[kColumns / 4];
};

// Runs of `kRun` columns, a multiple of 8, share a scale. A sum takes one instruction.
template <int kColumns, int kRun>
class RunScales {
 public:
  template <typename OfRow, typename OfColumn>
  __device__ __forceinline__ void Load(OfRow of_row, OfColumn of_column) {
#pragma unroll
    for (int run = 0; run < kColumns / kRun; ++run) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        products_[run][i] = of_row(AccumulatorRow(2 * i)) * of_column(run * kRun);
        asm volatile("" : "+f"(products_[run][i]));  // Or it would wait until it is needed.
      }
    }
  }

  __device__ __forceinline__ float Add(int i, float sum, float addend) const {
    return fmaf(sum, products_[AccumulatorColumnStep(i) / kRun][i / 2 % 2], addend);
  }

 private:
  float products_[kColumns / kRun][2];
};

}  // namespace infini::ops::gpu
