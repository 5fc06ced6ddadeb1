#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "gpu/fast_math.cuh"
#include "gpu/launch.h"
#include "gpu/vector.cuh"
#include "ops/sampling.h"

namespace infini::ops::gpu {

// One row of logits, as the sampler's team reads it. A thread always gets the same tokens.
template <typename T, typename Team, int kThreads>
struct LogitRow {
  __device__ LogitRow(const Sampling::Args& args, std::int64_t row)
      : logits(static_cast<const T*>(args.logits) + row * args.row_stride),
        stride(args.token_stride),
        size(static_cast<int>(args.vocabulary)) {
    const auto gap = static_cast<int>(-reinterpret_cast<std::uintptr_t>(logits) % kVectorBytes);
    head = gap / static_cast<int>(sizeof(T));
    vectors = stride == 1 && size > head ? (size - head) / kSize : 0;
  }

  // Starts bringing the block's first tokens into the L2 cache, a line for each thread.
  __device__ void PrefetchStart() const {
    constexpr int kVectorsPerLine = 8;
    const int i = threadIdx.x * kVectorsPerLine;
    const int vector = i / kThreads * Threads() + Team::Rank() * kThreads + i % kThreads;
    if (vector < vectors) Prefetch(logits + IdOfVector(vector));
  }

  // Calls `visit(logit, id)` for this thread's tokens, with `kInFlight` of them loaded at a time.
  template <int kInFlight = 16, typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) const {
#pragma unroll 1
    for (int first = Thread(); first < vectors; first += kInFlight / kSize * Threads()) {
      ForEachInBatch<kInFlight>(first, [&](float logit, int id, int) { visit(logit, id); });
    }
    ForEachLoose(visit);
  }

  // The same for the few tokens that pass `test(logit)`. `visit` is not unrolled.
  template <typename Test, typename Visit>
  __device__ __forceinline__ void ForEachIf(const Test& test, const Visit& visit) const {
    constexpr int kInFlight = 32;
#pragma unroll 1
    for (int first = Thread(); first < vectors; first += kInFlight / kSize * Threads()) {
      unsigned passed = 0;
      ForEachInBatch<kInFlight>(first, [&](float logit, int /*id*/, int place) {
        if (test(logit)) passed |= 1U << place;
      });
      for (; passed != 0; passed &= passed - 1) {
        const int place = __ffs(static_cast<int>(passed)) - 1;
        const int id = IdOfVector(first + place / kSize * Threads()) + place % kSize;
        visit(Widen(logits[id]), id);
      }
    }
    ForEachLoose([&](float logit, int id) {
      if (test(logit)) visit(logit, id);
    });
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
  float sign = 1;
  double origin = 0;  // fp64 logits lose next to nothing as floats once they count from the best.
  float best = 0;
  float depth_scale = 0;

 private:
  __device__ static int Threads() { return Team::Size() * kThreads; }
  __device__ static int Thread() { return Team::Rank() * kThreads + threadIdx.x; }
  __device__ int IdOfVector(int vector) const { return head + vector * kSize; }

  template <int kTokens, typename Visit>
  __device__ __forceinline__ void ForEachInBatch(int first, const Visit& visit) const {
    Vector<T, kSize> loaded[kTokens / kSize];
#pragma unroll
    for (int i = 0; i < kTokens / kSize; ++i) {
      loaded[i] =
          Vector<T, kSize>::Load(logits + IdOfVector(min(first + i * Threads(), vectors - 1)));
    }
#pragma unroll
    for (int i = 0; i < kTokens / kSize; ++i) {
      const int vector = first + i * Threads();
      if (vector >= vectors) continue;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        visit(Widen(loaded[i][j]), IdOfVector(vector) + j, i * kSize + j);
      }
    }
  }

  // What lies before and after the vectors, which is all of a strided row.
  template <typename Visit>
  __device__ __forceinline__ void ForEachLoose(const Visit& visit) const {
#pragma unroll 1
    for (int i = Thread(); i < size - vectors * kSize; i += Threads()) {
      const int id = i < head ? i : i + vectors * kSize;
      visit(Widen(logits[id * stride]), id);
    }
  }
};

}  // namespace infini::ops::gpu
