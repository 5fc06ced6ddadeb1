#pragma once

// A softmax that holds each row in registers, so that it is read once. A row belongs to part of a
// warp, a block or a cluster of blocks. Each warp takes exponentials against its own maximum, and
// the warps then exchange (maximum, sum) once.
//
// A block holds up to 32768 columns, and a Hopper cluster up to 262144. A wider row is read twice
// (`chunks.cu`), and fp64 three times. The layout depends on the width and the column strides
// alone, so a row's bits do not depend on the batch.

#include <cmath>
#include <cstdint>

#include "gpu/base/cluster.cuh"
#include "gpu/base/fast_math.cuh"
#include "gpu/base/reduce.cuh"
#include "gpu/base/vector.cuh"
#include "primitives/softmax/row_softmax.h"

namespace infini::ops::gpu {

// The values that a thread holds. A row in narrow shares takes a warp or part of one, in middle
// shares one warp, and in wide shares one or more.
inline constexpr int kNarrowShare = 16;
inline constexpr int kMiddleShare = 24;
inline constexpr int kWideShare = 32;

inline constexpr int kWidestBlockRow = kMaxBlockThreads * kWideShare;

// A thread's share of a row: vectors that start `step` columns apart. Columns count from its first.
template <typename T, int kSize, int kValues>
class RowShare {
 public:
  __device__ RowShare(int step, int width, int visible)
      : step_(step), width_(width), visible_(visible) {}

  // Only as far as the L2 cache.
  __device__ __forceinline__ void StartLoading(const T* first, std::int64_t stride) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (stride == 1 && i * step_ < visible_) Prefetch(first + i * step_);
    }
  }

  // Gives the largest of `sign` times the values.
  __device__ __forceinline__ float Load(const T* first, std::int64_t stride, float sign) {
    if (IsPacked(first, stride)) {
      Vector<T, kSize> loaded[kVectors] = {};
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i * step_ < visible_) loaded[i] = Vector<T, kSize>::Load(first + i * step_);
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i) loaded[i].ToFloats(values_[i]);
    } else {
      ForEachAt(first, stride, [&](float& x, int column, const T* address) {
        x = column < visible_ ? ToFloat(*address) : 0.0F;
      });
    }
    float maximum = -HUGE_VALF;
    ForEach([&](float& x, int column) {
      x = column < visible_ ? x * sign : -HUGE_VALF;
      maximum = fmaxf(maximum, x);
    });
    return maximum;
  }

  // Gives the sum of the new values.
  __device__ __forceinline__ float Exponentiate(float maximum, float log2_factor) {
    const float origin = maximum == -HUGE_VALF ? 0.0F : maximum;
    float sum = 0;
    ForEach([&](float& x, int /*column*/) { sum += x = FastExp2((x - origin) * log2_factor); });
    return sum;
  }

  __device__ __forceinline__ void Store(T* first, std::int64_t stride, float scale) {
    if (isfinite(scale)) {
      ForEach([&](float& x, int /*column*/) { x *= scale; });
    } else {  // The row has no softmax, but its hidden columns stay 0.
      ForEach([&](float& x, int column) { x = column < visible_ ? NAN : 0.0F; });
    }
    if (IsPacked(first, stride)) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (i * step_ < width_) Vector<T, kSize>::FromFloats(values_[i]).Store(first + i * step_);
      }
    } else {
      ForEachAt(first, stride, [&](float& x, int column, T* address) {
        if (column < width_) *address = FromFloat<T>(x);
      });
    }
  }

 private:
  static constexpr int kVectors = kValues / kSize;

  __device__ static bool IsPacked(const T* first, std::int64_t stride) {
    return stride == 1 && reinterpret_cast<std::uintptr_t>(first) % (kSize * sizeof(T)) == 0;
  }

  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) visit(values_[i][j], i * step_ + j);
    }
  }

  template <typename Pointer, typename Visit>
  __device__ __forceinline__ void ForEachAt(Pointer address, std::int64_t stride,
                                            const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i, address += (step_ - kSize) * stride) {
#pragma unroll
      for (int j = 0; j < kSize; ++j, address += stride)
        visit(values_[i][j], i * step_ + j, address);
    }
  }

  int step_;
  int width_;
  int visible_;
  float values_[kVectors][kSize];
};

// A maximum, and the sum of the exponentials that were taken against it.
struct alignas(8) SoftmaxTerms {
  // The sum, had they been taken against `larger`.
  __device__ __forceinline__ float SumAgainst(float larger, float log2_factor) const {
    return sum * FastExp2((maximum - (larger == -HUGE_VALF ? 0.0F : larger)) * log2_factor);
  }

  float maximum;
  float sum;
};

// The terms of each aligned group of `kLanes` lanes, together.
template <int kLanes>
__device__ __forceinline__ SoftmaxTerms Merge(SoftmaxTerms own, float log2_factor) {
  const float maximum = WarpReduce<kLanes>(own.maximum, Max{});
  return {maximum, WarpReduce<kLanes>(own.SumAgainst(maximum, log2_factor), Sum{})};
}

// What turns a warp's exponentials into probabilities. The whole cluster calls, and later `Wait`s.
template <typename Cluster>
__device__ __forceinline__ float ScaleAmongWarps(SoftmaxTerms own, float log2_factor) {
  constexpr SoftmaxTerms kNothing{-HUGE_VALF, 0};
  __shared__ SoftmaxTerms of_warp[kMaxBlockThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  SoftmaxTerms row = kNothing;
  if (lane < blockDim.x / kWarpSize) row = of_warp[lane];
  row = Merge<kWarpSize>(row, log2_factor);
  if constexpr (Cluster::kMaxSize > 1) {
    __shared__ SoftmaxTerms of_block;
    if (threadIdx.x == 0) of_block = row;
    Cluster::Sync();
    const int rank = threadIdx.x % Cluster::kMaxSize;
    row = kNothing;
    if (rank < Cluster::Size()) row = Cluster::Read(rank, of_block);
    row = Merge<Cluster::kMaxSize>(row, log2_factor);
  }
  Cluster::Arrive();
  return FastExp2((own.maximum - row.maximum) * log2_factor) / row.sum;
}

// With `kSpansWarps` a row has the whole cluster, and each warp one chunk of it. Otherwise it has a
// warp, or with narrow shares `1 << narrow_lanes_log2` lanes of one.
template <typename T, int kSize, int kValues, bool kSpansWarps, typename Cluster>
__global__ void __launch_bounds__(kMaxBlockThreads)
    SoftmaxInRegistersKernel(const RowSoftmax::Args args, int narrow_lanes_log2, float sign,
                             float log2_factor) {
  constexpr unsigned kEarlyBlocks = 512;  // Only these can start before the previous kernel ends.
  const int lanes = kValues > kNarrowShare ? kWarpSize : 1 << narrow_lanes_log2;
  const auto groups_in = [&](unsigned threads) {
    return kValues > kNarrowShare ? threads / kWarpSize : threads >> narrow_lanes_log2;
  };
  const int group = groups_in(Cluster::Rank() * blockDim.x + threadIdx.x);
  const int first =
      (kSpansWarps ? group * lanes * kValues : 0) + (threadIdx.x & (lanes - 1)) * kSize;
  const std::int64_t rows_per_cluster = kSpansWarps ? 1 : groups_in(blockDim.x);
  AllowNextKernel();

  for (std::int64_t first_row = rows_per_cluster * Cluster::Index(); first_row < args.rows.count;
       first_row += rows_per_cluster * Cluster::Count()) {
    const std::int64_t row = first_row + (kSpansWarps ? 0 : group);
    const bool exists = row < args.rows.count;
    const Offsets<2> offsets = args.rows[exists ? row : 0];
    const T* input = static_cast<const T*>(args.input) + offsets[0] + first * args.input_stride;
    T* out = static_cast<T*>(args.out) + offsets[1] + first * args.out_stride;
    RowShare<T, kSize, kValues> share(
        lanes * kSize, exists ? static_cast<int>(args.width) - first : 0,
        exists ? static_cast<int>(args.VisibleColumns(row)) - first : 0);
    if (kSize > 1 && !kSpansWarps && first_row < kEarlyBlocks * rows_per_cluster) {
      share.StartLoading(input, args.input_stride);
    }
    WaitForPreviousKernel();

    const float maximum = GroupReduce(share.Load(input, args.input_stride, sign), lanes, Max{});
    const float sum = GroupReduce(share.Exponentiate(maximum, log2_factor), lanes, Sum{});
    share.Store(out, args.out_stride,
                kSpansWarps ? ScaleAmongWarps<Cluster>({maximum, sum}, log2_factor) : 1 / sum);
    if (kSpansWarps) Cluster::Wait();
  }
}

// For fp16, bf16 and fp32. The threads must hold the row between them.
template <int kValues, bool kSpansWarps, typename Cluster>
void LaunchSoftmaxInRegisters(const Context& context, const RowSoftmax::Args& args,
                              const LaunchShape& shape, int narrow_lanes_log2 = 0) {
  const auto kernel = DispatchFloat(args.dtype, [&](auto x) {
    using T = decltype(x);
    return args.width % kVectorSize<T> == 0
               ? SoftmaxInRegistersKernel<T, kVectorSize<T>, kValues, kSpansWarps, Cluster>
               : SoftmaxInRegistersKernel<T, 1, kValues, kSpansWarps, Cluster>;
  });
  Launch(context, kernel, shape, args, narrow_lanes_log2, args.Sign(), args.Factor() * kLog2E);
}

}  // namespace infini::ops::gpu
