#pragma once

// One row of logits, as a thread searches it. One pass notes the largest logit of every chunk,
// which lets the later passes skip most of them. A histogram then finds the bin that holds a goal,
// and only that bin is sorted.

#include <algorithm>
#include <cmath>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd.h"
#include "primitives/sampling/sampling.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL::search {

using sampling::Cut;
using sampling::kBins;
using sampling::Measure;

inline constexpr int kChunkSize = 256;
inline constexpr int kMostSorted = 2048;

struct Token {
  std::uint64_t Size(Measure measure) const { return measure == Measure::kCount ? 1 : mass; }

  OrderKey key;
  std::uint32_t mass;
  int bin;
};

class Histogram {
 public:
  void Add(int bin, std::uint64_t amount) {
    bins_[bin] += amount;
    total_ += amount;
  }

  std::uint64_t total() const { return total_; }

  // The bin in which the running total reaches `goal`. `before` grows by the bins ahead of it.
  int Find(std::uint64_t goal, std::uint64_t& before) const {
    int bin = 0;
    while (bin + 1 < kBins && before + bins_[bin] < goal) before += bins_[bin++];
    return bin;
  }

 private:
  std::uint64_t bins_[kBins] = {};
  std::uint64_t total_ = 0;
};

template <typename T>
class LogitRow {
 public:
  LogitRow(const sampling::Logits& logits, std::int64_t row, const sampling::Settings& settings)
      : logits_(logits.At<const T>(row)),
        stride_(logits.token_stride),
        size_(logits.vocabulary),
        chunks_(CeilDiv<std::int64_t>(size_, kChunkSize)),
        sign_(settings.Sign()),
        depth_scale_(settings.DepthScale()),
        too_deep_(settings.too_deep),
        chunk_best_(chunks_) {
    if constexpr (std::is_same_v<T, double>) MeasureFromBest();
    FindBest();
  }

  std::int64_t chunks() const { return chunks_; }
  std::int64_t SizeOf(std::int64_t chunk) const {
    return std::min<std::int64_t>(size_ - chunk * kChunkSize, kChunkSize);
  }
  float best() const { return best_; }
  float BestOf(std::int64_t chunk) const { return chunk_best_[chunk]; }

  // A logit as `ForEachVectorOf` gives it.
  float operator[](std::int64_t id) const {
    if constexpr (std::is_same_v<T, double>) {
      return static_cast<float>(logits_[id * stride_] - origin_) * sign_;
    } else {
      return ToFloat(logits_[id * stride_]) * sign_;
    }
  }

  bool HasSoftmax() const { return !has_nan_ && best_ > -kInfinity && best_ < kInfinity; }

  std::uint32_t FirstBest() const {
    std::int64_t chunk = 0;
    while (chunk + 1 < chunks_ && chunk_best_[chunk] != best_) ++chunk;
    std::int64_t first = -1;
    ForEachVectorOf(chunk, [&](Vector logits, std::int64_t id) {
      if (first < 0 && Any(logits == best_)) first = id + __builtin_ctz(LaneMask(logits == best_));
    });
    return first < 0 || best_ == -kInfinity ? 0 : first;
  }

  // Forgets all but the first `k` tokens.
  void KeepTopK(std::int64_t k) {
    if (k <= chunks_) floor_ = KthChunkBest(k);
    const Histogram counts = Tally(Measure::kCount);
    if (counts.total() <= static_cast<std::uint64_t>(k)) return;
    KeepUpTo(Select(counts, Measure::kCount, k).key);
  }

  void KeepUpTo(OrderKey last) {
    last_ = last;
    floor_ = ValueOf(last);
  }

  bool KeepsAnyOf(std::int64_t chunk) const { return Reaches(chunk, too_deep_); }

  // Calls `visit(masses, id)` for the vectors of a chunk. A token that is not kept has none.
  template <typename Visit>
  INFINI_OPS_SIMD_INLINE void ForEachMassOf(std::int64_t chunk, const Visit& visit) const {
    const float best = best_;
    const float depth_scale = depth_scale_;
    const float too_deep = too_deep_;
    const float floor = floor_;
    const int last_id = last_ == kLastKey ? INT32_MAX : static_cast<int>(IdOf(last_));
    const auto masses_of = [=](Vector logits) {
      const Vector depth = (best - logits) * depth_scale;
      const Vector share = Exp2(depth * (-1.0F / sampling::kBinsPerOctave));
      const Vector mass = (share * sampling::kBestMass + sampling::kRounder) - sampling::kRounder;
      return depth < too_deep ? mass : Vector{};
    };
    if (floor == -kInfinity) {
      return ForEachVectorOf(chunk,
                             [&](Vector logits, std::int64_t id) { visit(masses_of(logits), id); });
    }
    ForEachVectorOf(chunk, [&](Vector logits, std::int64_t id) {
      const Vector if_above = masses_of(logits);
      const Vector if_tied = LaneIndex() <= last_id - static_cast<int>(id) ? if_above : Vector{};
      const Vector unless_above = logits == floor ? if_tied : Vector{};
      visit(logits > floor ? if_above : unless_above, id);
    });
  }

  Histogram Tally(Measure measure) const {
    Histogram histogram;
    ForEach(0, kBins, [&](const Token& token) { histogram.Add(token.bin, token.Size(measure)); });
    return histogram;
  }

  Cut Select(const Histogram& tally, Measure measure, std::uint64_t goal) const {
    std::uint64_t before = 0;
    const int bin = tally.Find(goal, before);
    OrderKey first = 0;
    OrderKey last = kLastKey;
    const auto for_each_candidate = [&](const auto& visit) {
      ForEach(bin, bin + 1, [&, from = first, to = last](const Token& token) {
        if (token.key >= from && token.key <= to) visit(token);
      });
    };

    Token candidates[kMostSorted];
    while (true) {
      int count = 0;
      OrderKey lowest = kLastKey;
      OrderKey highest = 0;
      for_each_candidate([&](const Token& token) {
        if (count < kMostSorted) candidates[count] = token;
        ++count;
        lowest = token.key < lowest ? token.key : lowest;
        highest = token.key > highest ? token.key : highest;
      });
      if (count <= kMostSorted) return SelectBySorting(candidates, count, measure, before, goal);

      // A crowded bin is split evenly by key, as often as it takes.
      const OrderKey width = (highest - lowest) / kBins + 1;
      Histogram parts;
      for_each_candidate([&](const Token& token) {
        parts.Add(static_cast<int>((token.key - lowest) / width), token.Size(measure));
      });
      first = lowest + parts.Find(goal, before) * width;
      last = first + width - 1;
    }
  }

  // Calls `visit(logits, id)` for the vectors of a chunk, with -0 as 0, and -inf past the row's
  // end.
  template <typename Visit>
  INFINI_OPS_SIMD_INLINE void ForEachVectorOf(std::int64_t chunk, const Visit& visit) const {
    const std::int64_t first = chunk * kChunkSize;
    const std::int64_t stride = stride_;
    const T* source = logits_ + first * stride;
    const Vector sign = Broadcast(sign_);
    ForEachVector(SizeOf(chunk), [&](std::int64_t i, int count) {
      Vector logits{};
      if constexpr (std::is_same_v<T, double>) {
        for (int lane = 0; lane < count; ++lane) {
          logits[lane] = static_cast<float>(source[(i + lane) * stride] - origin_);
        }
      } else {
        logits = LoadStrided(source + i * stride, stride, count);
      }
      visit(KeepFirst(Fma(logits, sign, Vector{}), count, -kInfinity), first + i);
    });
  }

  // At least `k` logits are this large.
  float KthChunkBest(std::int64_t k) const {
    const Scratch<float> bests(chunks_);
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) bests[chunk] = chunk_best_[chunk];
    std::nth_element(bests.data(), bests.data() + k - 1, bests.data() + chunks_,
                     [](float a, float b) { return a > b; });
    return bests[k - 1];
  }

 private:
  // Whether a chunk may hold a kept token that is not `too_deep`.
  bool Reaches(std::int64_t chunk, float too_deep) const {
    return chunk_best_[chunk] >= floor_ && (best_ - chunk_best_[chunk]) * depth_scale_ < too_deep;
  }

  static Cut SelectBySorting(Token* tokens, int count, Measure measure, std::uint64_t before,
                             std::uint64_t goal) {
    std::sort(tokens, tokens + count, [](const Token& a, const Token& b) { return a.key < b.key; });
    Cut cut{0, before, before};
    for (int i = 0; i < count && cut.through < goal; ++i) {
      cut = {tokens[i].key, cut.through, cut.through + tokens[i].Size(measure)};
    }
    return cut;
  }

  // fp64 logits lose next to nothing as floats once they are distances from the best.
  void MeasureFromBest() {
    double best = -HUGE_VAL;
    for (std::int64_t id = 0; id < size_; ++id) {
      const double logit = logits_[id * stride_] * sign_;
      if (logit > best && logit < HUGE_VAL) best = logit;
    }
    if (best > -HUGE_VAL) origin_ = best * sign_;
  }

  void FindBest() {
    IntVector nan{};
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      Vector best = Broadcast(-kInfinity);
      ForEachVectorOf(chunk, [&](Vector logits, std::int64_t /*id*/) {
        best = Max(logits, best);
        nan |= IsNan(logits);
      });
      chunk_best_[chunk] = ReduceMax(best);
      if (chunk_best_[chunk] > best_) best_ = chunk_best_[chunk];
    }
    has_nan_ = Any(nan);
  }

  // Visits the tokens still kept that lie in bins `[first_bin, end_bin)`.
  template <typename Visit>
  void ForEach(int first_bin, int end_bin, const Visit& visit) const {
    constexpr float kLogMassPerBin = -0.693147181F / sampling::kBinsPerOctave;
    const auto shallowest = static_cast<float>(first_bin);
    const float too_deep = std::min(static_cast<float>(end_bin), too_deep_);
    const float best = best_;
    const float depth_scale = depth_scale_;
    const float floor = floor_;
    const OrderKey last = last_;
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      if (!Reaches(chunk, too_deep)) continue;
      ForEachVectorOf(chunk, [&](Vector logits, std::int64_t id) {
        const Vector depth = (best - logits) * depth_scale;
        std::uint32_t lanes =
            LaneMask((depth >= shallowest) & (depth < too_deep) & (logits >= floor));
        if (lanes == 0) return;
        const Vector mass = Exp(depth * kLogMassPerBin) * sampling::kBestMass + 0.5F;
        for (; lanes != 0; lanes &= lanes - 1) {
          const int lane = __builtin_ctz(lanes);
          const Token token{KeyOf(logits[lane], id + lane), static_cast<std::uint32_t>(mass[lane]),
                            static_cast<int>(depth[lane])};
          if (token.key <= last) visit(token);
        }
      });
    }
  }

  const T* logits_;
  std::int64_t stride_;
  std::int64_t size_;
  std::int64_t chunks_;
  float sign_;
  float depth_scale_;
  float too_deep_;
  double origin_ = 0;
  Scratch<float> chunk_best_;
  float best_ = -kInfinity;
  bool has_nan_ = false;
  float floor_ = -kInfinity;  // No token below it is kept.
  OrderKey last_ = kLastKey;
};

// Calls `body(row)` for each row. They differ in cost with their settings, so they are dealt as
// threads come free.
template <typename Body>
void ForEachRow(std::int64_t rows, std::int64_t vocabulary, const Body& body) {
  ParallelForDynamic(rows, GrainFor(vocabulary + kBins), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) body(row);
  });
}

}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL::search
