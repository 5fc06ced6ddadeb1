#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "gpu/fast_math.cuh"
#include "gpu/launch.h"
#include "gpu/vector.cuh"
#include "ops/sampling.h"

namespace infini::ops::gpu {

enum class Direction { kForwards, kBackwards };

// One row of logits, as the sampler's team reads it. A thread always gets the same tokens, in
// batches that it loads at once. Batch `i` belongs to part `i % kParts` of its share.
template <typename T, typename Team, int kThreads>
struct LogitRow {
  static constexpr int kParts = 8;
  static constexpr unsigned kAllParts = (1U << kParts) - 1;

  static constexpr float kSlope = -1.0F / sampling::kBinsPerOctave;  // Of log2(mass) by depth.

  // What a thread saw in its share.
  struct Survey {
    float best;
    float part_best[kParts];
    bool has_nan;
  };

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

  __device__ __forceinline__ Survey TakeSurvey() const {
    Survey survey{-HUGE_VALF, {}, false};
    for (float& part_best : survey.part_best) part_best = -HUGE_VALF;
#pragma unroll 1
    for (int batch = 0; FirstVectorOf(batch) < vectors; ++batch) {
      float batch_best = -HUGE_VALF;
      ForEachInBatch(batch, [&](float logit, int /*place*/) {
        batch_best = fmaxf(batch_best, logit);
        survey.has_nan |= isnan(logit);
      });
      survey.best = fmaxf(survey.best, batch_best);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const float candidate = batch % kParts == part ? batch_best : -HUGE_VALF;
        survey.part_best[part] = fmaxf(survey.part_best[part], candidate);
      }
    }
    ForEachLoose([&](float logit, int /*id*/) {
      survey.best = fmaxf(survey.best, logit);
      survey.has_nan |= isnan(logit);
    });
    return survey;
  }

  // The parts that hold a logit which passes `test`, if passing is a matter of being large.
  template <typename Test>
  __device__ static unsigned PartsWith(const Survey& survey, const Test& test) {
    unsigned parts = 0;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      parts |= test(survey.part_best[part]) ? 1U << part : 0;
    return parts;
  }

  // Calls `test(logit)` for this thread's tokens, and `visit(logit, id)` for the few that pass.
  // Only `test` is unrolled. It also gets padding of -inf, which must not pass.
  template <Direction kDirection = Direction::kForwards, typename Test, typename Visit>
  __device__ __forceinline__ void ForEachIf(const Test& test, const Visit& visit,
                                            unsigned parts = kAllParts) const {
    while (parts != 0) {
      const int part = kDirection == Direction::kForwards ? LowestBit(parts)
                                                          : 31 - __clz(static_cast<int>(parts));
      parts ^= 1U << part;
#pragma unroll 1
      for (int batch = part; FirstVectorOf(batch) < vectors; batch += kParts) {
        unsigned passed = 0;
        ForEachInBatch(batch,
                       [&](float logit, int place) { passed |= test(logit) ? 1U << place : 0; });
        for (; passed != 0; passed &= passed - 1) {
          const unsigned place = LowestBit(passed);
          const int id =
              IdOfVector(FirstVectorOf(batch) + place / kSize * Threads()) + place % kSize;
          visit(Widen(logits[id]), id);
        }
      }
    }
    ForEachLoose([&](float logit, int id) {
      if (test(logit)) visit(logit, id);
    });
  }

  // The same for all tokens, in little code and with little speed.
  template <typename Visit>
  __device__ __forceinline__ void ForEachSlowly(const Visit& visit) const {
#pragma unroll 2
    for (int id = Thread(); id < size; id += Threads()) visit(Widen(logits[id * stride]), id);
  }

  // In bins. It is NaN or at least `kBins` for a token of no mass.
  __device__ float Depth(float logit) const { return (best - logit) * depth_scale; }

  __device__ static std::uint32_t MassAt(float depth, float slope = kSlope,
                                         float top = sampling::kBestMass) {
    return static_cast<std::uint32_t>(fmaf(FastExp2(depth * slope), top, 0.5F));
  }

  __device__ static int Threads() { return Team::Size() * kThreads; }
  __device__ static int Thread() { return Team::Rank() * kThreads + threadIdx.x; }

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
  static constexpr int kSize = kVectorSize<T>;
  static constexpr int kLoads = 32 / kSize;  // A batch has a token for each bit of a word.

  __device__ static int LowestBit(unsigned bits) { return __ffs(static_cast<int>(bits)) - 1; }
  __device__ static int FirstVectorOf(int batch) { return batch * kLoads * Threads() + Thread(); }
  __device__ int IdOfVector(int vector) const { return head + vector * kSize; }

  // Adding zero turns -0 into 0.
  __device__ float Widen(T logit, float addend = 0) const {
    if constexpr (std::is_same_v<T, double>) {
      return static_cast<float>(logit * sign - origin) + addend;
    } else {
      return fmaf(ToFloat(logit), sign, addend);
    }
  }

  // Past the row's end it repeats the last vector, lowered to -inf, and so needs no branch.
  template <typename Visit>
  __device__ __forceinline__ void ForEachInBatch(int batch, const Visit& visit) const {
    Vector<T, kSize> loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int vector = min(FirstVectorOf(batch) + i * Threads(), vectors - 1);
      loaded[i] = Vector<T, kSize>::Load(logits + IdOfVector(vector));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float addend = FirstVectorOf(batch) + i * Threads() < vectors ? 0.0F : -HUGE_VALF;
#pragma unroll
      for (int j = 0; j < kSize; ++j) visit(Widen(loaded[i][j], addend), i * kSize + j);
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
