#pragma once

// Copies scattered rows into shared memory with `cp.async`, 8 elements at a time.

#include <cstdint>

#include "gpu/base/sm80/float8.cuh"
#include "gpu/base/sm80/ptx.cuh"

namespace infini::ops::gpu::prefill {

// 16 bytes of padding put the 8 rows of an `ldmatrix` in different banks.
template <typename T, int kDim>
using PaddedRow = T[kDim + 8];

// The share of one of `kThreads` threads in filling `kRows` rows.
template <typename T, int kDim, int kRows, int kThreads>
class RowCopier {
 public:
  __device__ explicit RowCopier(PaddedRow<T, kDim>* rows) : rows_(rows) {}

  // Starts copying `dim` elements from each `source(row)`; the rest, and null rows, become zeros.
  // Elements of one byte need `Widen` once they have landed.
  template <int kElementBytes, typename Source>
  __device__ __forceinline__ void Start(int dim, Source source) const {
    const char* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources[pass] = static_cast<const char*>(source(Row(pass)));
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t to = SharedAddress(&rows_[Row(pass)][Column(step)]);
        const char* const from = sources[pass] + Column(step) * kElementBytes;
        const bool valid = sources[pass] != nullptr && Column(step) < dim;
        if constexpr (kElementBytes == 2) {
          CpAsync16(to, from, valid);
        } else {
          CpAsync8(to, from, valid);
        }
      }
    }
    CpAsyncCommit();
  }

  // Widens in place the fp8 elements that this thread copied.
  __device__ __forceinline__ void Widen(DataType format) const {
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        auto& chunk = reinterpret_cast<uint4&>(rows_[Row(pass)][Column(step)]);
        const uint32_t low = chunk.x;
        const uint32_t high = chunk.y;
        chunk = {WidenFloat8Pair<T>(low, format), WidenFloat8Pair<T>(low >> 16, format),
                 WidenFloat8Pair<T>(high, format), WidenFloat8Pair<T>(high >> 16, format)};
      }
    }
  }

 private:
  static constexpr int kRowThreads = kDim % 64 == 0 ? 8 : 4;
  static constexpr int kPassRows = kThreads / kRowThreads;
  static constexpr int kPasses = kRows / kPassRows;
  static constexpr int kSteps = kDim / 8 / kRowThreads;
  static_assert(kRows % kPassRows == 0 && kDim % (8 * kRowThreads) == 0);

  __device__ static int Row(int pass) {
    return static_cast<int>(threadIdx.x % kThreads / kRowThreads) + pass * kPassRows;
  }

  __device__ static int Column(int step) {
    return 8 * (static_cast<int>(threadIdx.x % kRowThreads) + step * kRowThreads);
  }

  PaddedRow<T, kDim>* rows_;
};

}  // namespace infini::ops::gpu::prefill
