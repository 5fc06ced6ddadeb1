#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "gpu/base/fast_math.cuh"
#include "gpu/base/launch.h"
#include "gpu/base/vector.cuh"
#include "primitives/sampling/sampling.h"

namespace infini::ops::gpu {

inline constexpr int kBatchSize = 32;  // A token for each bit of a word.

// The dynamic shared memory in which a block can keep a tag of one byte for each of its tokens.
inline std::size_t TagBytes(std::size_t vocabulary, std::size_t cluster_size, std::size_t threads) {
  return RoundUp(CeilDiv(vocabulary, cluster_size), threads * kBatchSize);
}

// One row of logits, as a cluster reads it. A thread always gets the same tokens, in
// batches that it loads at once. Batch `i` belongs to part `i % kParts` of its share.
template <typename T, typename Cluster, int kThreads>
struct LogitRow {
  static constexpr int kSize = kVectorSize<T>;
  static constexpr int kParts = 8;
  static constexpr unsigned kAllParts = (1U << kParts) - 1;

  static constexpr float kSlope = -1.0F / sampling::kBinsPerOctave;  // Of log2(mass) by depth.

  // What a thread saw in its share.
  struct Survey {
    float best;
    float part_best[kParts];
    bool has_nan;
  };

  __device__ LogitRow(const sampling::Logits& rows, std::int64_t row)
      : logits(rows.At<const T>(row)),
        stride(rows.token_stride),
        size(static_cast<int>(rows.vocabulary)) {
    const auto gap = static_cast<int>(-reinterpret_cast<std::uintptr_t>(logits) % kVectorBytes);
    head = gap / static_cast<int>(sizeof(T));
    vectors = stride == 1 && size > head ? (size - head) / kSize : 0;
  }

  // Starts bringing the block's first tokens into the L2 cache, a line for each thread.
  __device__ void PrefetchStart() const {
    constexpr int kVectorsPerLine = 8;
    const int i = threadIdx.x * kVectorsPerLine;
    const int vector = i / kThreads * Threads() + Cluster::Rank() * kThreads + i % kThreads;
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
  template <typename Test, typename Visit>
  __device__ __forceinline__ void ForEachIf(const Test& test, const Visit& visit,
                                            unsigned parts = kAllParts) const {
    for (; parts != 0; parts &= parts - 1) {
#pragma unroll 1
      for (int batch = LowestBit(parts); FirstVectorOf(batch) < vectors; batch += kParts) {
        unsigned passed = 0;
        ForEachInBatch(batch,
                       [&](float logit, int place) { passed |= test(logit) ? 1U << place : 0; });
        for (; passed != 0; passed &= passed - 1) {
          const int id = IdAt(batch, LowestBit(passed));
          visit(Widen(logits[id]), id);
        }
      }
    }
    ForEachLoose([&](float logit, int id) {
      if (test(logit)) visit(logit, id);
    });
  }

  // The same for all tokens, where many pass: less is unrolled, and nothing is loaded twice.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Visit& visit) const {
    Vector<T, kSize> next{};
    if (Thread() < vectors) next = LoadVector(Thread());
#pragma unroll 1
    for (int vector = Thread(); vector < vectors; vector += Threads()) {
      const Vector<T, kSize> loaded = next;
      next = LoadVector(vector + Threads());
#pragma unroll
      for (int j = 0; j < kSize; ++j) visit(Widen(loaded[j]), IdOfVector(vector) + j);
    }
    ForEachLoose(visit);
  }

  // Calls `visit(logits, id)` for this thread's vectors, which leave out the loose tokens. Those
  // outside `parts` are not read, and count as -inf.
  template <typename Visit>
  __device__ __forceinline__ void ForEachVector(const Visit& visit,
                                                unsigned parts = kAllParts) const {
#pragma unroll 1
    for (int batch = 0; FirstVectorOf(batch) < vectors; ++batch) {
      Vector<T, kSize> loaded[kLoads] = {};
      if (IsIn(parts, batch)) LoadBatch<Reading::kLast>(batch, loaded);
      const float addend = IsIn(parts, batch) ? 0.0F : -HUGE_VALF;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int vector = FirstVectorOf(batch) + i * Threads();
        float widened[kSize];
#pragma unroll
        for (int j = 0; j < kSize; ++j) widened[j] = Widen(loaded[i][j], addend);
        if (vector < vectors) visit(widened, IdOfVector(vector));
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

  // Calls `tag_of(logit)` for this thread's tokens and for padding of -inf, and with `has_tags`
  // keeps the low byte of each result. It goes backwards, to start with what is still in the cache.
  template <typename TagOf>
  __device__ __forceinline__ void TagEach(const TagOf& tag_of, unsigned parts) const {
#pragma unroll 1
    for (int batch = CeilDiv(vectors - Thread(), kLoads * Threads()) - 1; batch >= 0; --batch) {
      if (!IsIn(parts, batch)) continue;
      std::uint32_t words[kBatchSize / 4] = {};
      ForEachInBatch<Reading::kLast>(batch, [&](float logit, int place) {
        words[place / 4] |= (tag_of(logit) & 0xffU) << place % 4 * 8;
      });
      if (has_tags) {
        TagsOf(batch, 0) = {words[0], words[1], words[2], words[3]};
        TagsOf(batch, 1) = {words[4], words[5], words[6], words[7]};
      }
    }
    ForEachLoose([&](float logit, int /*id*/) { tag_of(logit); });
  }

  // Calls `visit(id)`, until it returns false, for this thread's tokens that have the tag and a few
  // others. Loose tokens have none, and take `test(logit)` instead.
  template <typename Test, typename Visit>
  __device__ __forceinline__ void ForEachTagged(unsigned tag, const Test& test, const Visit& visit,
                                                unsigned parts) const {
    constexpr std::uint32_t kEachByte = 0x01010101;
#pragma unroll 1
    for (int batch = 0; FirstVectorOf(batch) < vectors; ++batch) {
      if (!IsIn(parts, batch)) continue;
      const uint4 a = TagsOf(batch, 0), b = TagsOf(batch, 1);
      const std::uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      unsigned matches = 0;  // Byte `j` of word `i` is bit `8 * j + i`.
#pragma unroll
      for (int i = 0; i < kBatchSize / 4; ++i) {
        const std::uint32_t differences = words[i] ^ (tag & 0xff) * kEachByte;
        matches |= ((differences - kEachByte) & ~differences & kEachByte << 7) >> (7 - i);
      }
      for (; matches != 0; matches &= matches - 1) {
        const unsigned bit = LowestBit(matches);
        const int id = IdAt(batch, bit % 8 * 4 + bit / 8);
        if (id < IdOfVector(vectors) && !visit(id)) return;
      }
    }
    ForEachLoose([&](float logit, int id) {
      if (test(logit)) visit(id);
    });
  }

  __device__ float operator[](int id) const { return Widen(logits[id * stride]); }

  // In bins. It is NaN or at least `too_deep` for a token of no mass.
  __device__ float Depth(float logit) const { return (best - logit) * depth_scale; }

  __device__ bool HasMass(float logit) const { return Depth(logit) < too_deep; }

  // For a depth in `[0, 2^23)`. A conversion would share the slow unit with `MassAt`.
  __device__ static int BinAt(float depth) {
#ifdef INFINI_OPS_PTX
    return BitCast<int>(__fadd_rz(depth, 0x1p23F)) - BitCast<int>(0x1p23F);
#else
    return static_cast<int>(depth);
#endif
  }

  __device__ static std::uint32_t MassAt(float depth, float slope = kSlope,
                                         float top = sampling::kBestMass) {
    return static_cast<std::uint32_t>(fmaf(FastExp2(depth * slope), top, 0.5F));
  }

  // The same as a float, with no conversion.
  __device__ static float RealMassAt(float depth) {
    return fmaf(FastExp2(depth * kSlope), sampling::kBestMass, sampling::kRounder) -
           sampling::kRounder;
  }

  __device__ static int Threads() { return Cluster::Size() * kThreads; }
  __device__ static int Thread() { return Cluster::Rank() * kThreads + threadIdx.x; }

  const T* logits;
  std::int64_t stride;
  int size;
  int head;  // Tokens before the first aligned vector.
  int vectors;
  float sign = 1;
  double origin = 0;  // fp64 logits lose next to nothing as floats once they count from the best.
  float best = 0;
  float depth_scale = 0;
  float too_deep = sampling::kBins;
  bool has_tags = false;

 private:
  // What is read for the last time should not push the rest out of the cache: 6% on an H100.
  enum class Reading { kNotLast, kLast };

  static constexpr int kLoads = kBatchSize / kSize;

  __device__ static int LowestBit(unsigned bits) { return __ffs(static_cast<int>(bits)) - 1; }
  __device__ static bool IsIn(unsigned parts, int batch) {
    return parts == kAllParts || (parts >> batch % kParts & 1) != 0;
  }
  __device__ static int FirstVectorOf(int batch) { return batch * kLoads * Threads() + Thread(); }
  __device__ int IdOfVector(int vector) const { return head + vector * kSize; }
  __device__ int IdAt(int batch, unsigned place) const {
    return IdOfVector(FirstVectorOf(batch) + place / kSize * Threads()) + place % kSize;
  }
  __device__ static uint4& TagsOf(int batch, int half) {
    return DynamicSharedMemory<uint4>()[(2 * batch + half) * kThreads + threadIdx.x];
  }

  // Adding zero turns -0 into 0.
  __device__ float Widen(T logit, float addend = 0) const {
    if constexpr (std::is_same_v<T, double>) {
      return static_cast<float>(logit * sign - origin) + addend;
    } else {
      return fmaf(ToFloat(logit), sign, addend);
    }
  }

  // Past the row's end it repeats the last vector.
  template <Reading kReading = Reading::kNotLast>
  __device__ Vector<T, kSize> LoadVector(int vector) const {
    const T* const address = logits + IdOfVector(min(vector, vectors - 1));
#ifdef INFINI_OPS_PTX
    if constexpr (kReading == Reading::kLast) {
      return {__ldcs(reinterpret_cast<const uint4*>(address))};
    }
#endif
    return Vector<T, kSize>::Load(address);
  }

  template <Reading kReading>
  __device__ __forceinline__ void LoadBatch(int batch, Vector<T, kSize> (&loaded)[kLoads]) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      loaded[i] = LoadVector<kReading>(FirstVectorOf(batch) + i * Threads());
    }
  }

  // What lies past the row's end is lowered to -inf, and so needs no branch.
  template <Reading kReading = Reading::kNotLast, typename Visit>
  __device__ __forceinline__ void ForEachInBatch(int batch, const Visit& visit) const {
    Vector<T, kSize> loaded[kLoads];
    LoadBatch<kReading>(batch, loaded);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float addend = FirstVectorOf(batch) + i * Threads() < vectors ? 0.0F : -HUGE_VALF;
#pragma unroll
      for (int j = 0; j < kSize; ++j) visit(Widen(loaded[i][j], addend), i * kSize + j);
    }
  }
};

}  // namespace infini::ops::gpu
