#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "gpu/fast_math.cuh"
#include "gpu/vector.cuh"
#include "ops/sampling.h"

namespace infini::ops::gpu {

// One row of logits, as the sampler's team reads it. A thread always gets the same tokens.
template <typename T, typename Team, int kThreads>
struct LogitRow {
  __device__ LogitRow(const Sampling::Args& args, std::int64_t row, float sign)
      : logits(static_cast<const T*>(args.logits) + row * args.row_stride),
        stride(args.token_stride),
        size(static_cast<int>(args.vocabulary)),
        sign(sign) {
    const auto gap = static_cast<int>(-reinterpret_cast<std::uintptr_t>(logits) % kVectorBytes);
    head = gap / static_cast<int>(sizeof(T));
    vectors = stride == 1 && size > head ? (size - head) / kSize : 0;
  }

  // Calls `visit(logit, id)` for this thread's tokens, with `kInFlight` of them loaded at a time.
  template <int kInFlight = 16, typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) const {
    constexpr int kLoads = kInFlight / kSize;
    const int threads = Team::Size() * kThreads;
    const int thread = Team::Rank() * kThreads + threadIdx.x;
#pragma unroll 1
    for (int first = thread; first < vectors; first += kLoads * threads) {
      Vector<T, kSize> loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int vector = first + i * threads;
        if (vector < vectors) loaded[i] = Vector<T, kSize>::Load(logits + head + vector * kSize);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int vector = first + i * threads;
        if (vector >= vectors) break;
#pragma unroll
        for (int j = 0; j < kSize; ++j) visit(Widen(loaded[i][j]), head + vector * kSize + j);
      }
    }
    // What lies before and after the vectors, which is all of a strided row.
#pragma unroll 1
    for (int i = thread; i < size - vectors * kSize; i += threads) {
      const int id = i < head ? i : i + vectors * kSize;
      visit(Widen(logits[id * stride]), id);
    }
  }

  // Adding zero turns -0 into 0.
  __device__ float Widen(T logit) const {
    if constexpr (std::is_same_v<T, double>) {
      return static_cast<float>(logit * sign - origin) + 0.0F;
    } else {
      return fmaf(ToFloat(logit), sign, 0.0F);
    }
  }

  // In bins. It is NaN or at least `kBins` for a token of no mass.
  __device__ float Depth(float logit) const { return (best - logit) * depth_scale; }

  __device__ static std::uint32_t MassAt(float depth) {
    const float weight = FastExp2(depth * (-1.0F / sampling::kBinsPerOctave));
    return static_cast<std::uint32_t>(fmaf(weight, sampling::kBestMass, 0.5F));
  }

  static constexpr int kSize = kVectorSize<T>;

  const T* logits;
  std::int64_t stride;
  int size;
  int head;  // Tokens before the first aligned vector.
  int vectors;
  float sign;
  double origin = 0;  // fp64 logits lose next to nothing as floats once they count from the best.
  float best = 0;
  float depth_scale = 0;
};

}  // namespace infini::ops::gpu
