#pragma once

// A cluster of blocks searches a row for its first tokens, by count or by mass. It reads the row
// once to find the best logit, and again for a histogram. Shared memory holds the histograms, a
// short list of candidates and, where there is room, a byte of each token's bin, which saves
// reading the row a third time to list one bin. All blocks of a cluster reach the same decisions,
// so none has to tell the others. The whole cluster calls each function together.

#include <cstdint>

#include "gpu/base/cluster.cuh"
#include "gpu/sampling/candidate_list.cuh"
#include "gpu/sampling/histogram.cuh"
#include "gpu/sampling/logit_row.cuh"
#include "primitives/sampling/sampling.h"

namespace infini::ops::gpu {

template <typename T, typename Cluster, int kThreads>
class RowSearch {
 public:
  using Row = LogitRow<T, Cluster, kThreads>;
  using Survey = typename Row::Survey;
  using List = CandidateList<Cluster, kThreads>;
  using Cut = sampling::Cut;
  using Measure = sampling::Measure;

  // The mass that min-p and top-k leave, and how much of it top-p asks for.
  struct Goals {
    std::uint64_t top_k_mass;
    std::uint64_t top_p;
  };

  __device__ static bool IsLeader() { return Cluster::Rank() == 0 && threadIdx.x == 0; }

  __device__ static const List& list() { return shared().list; }

  // They are there after the next barrier. `source` is `Filters`, or the sampler's `Args`.
  template <typename Source>
  __device__ static const sampling::Settings& StartReadingSettings(const Source& source,
                                                                   std::int64_t output) {
    constexpr int kSpacing = kThreads / 8;
    static_assert(Source::kSettingParts * kSpacing <= kThreads);
    const int part = threadIdx.x / kSpacing;
    __syncthreads();
    if (threadIdx.x % kSpacing == 0 && part < Source::kSettingParts) {
      source.ReadSettings(output, part, shared().settings);
    }
    return shared().settings;
  }

  // The first pass, which sets `row.best`. That is infinite if the row has no softmax.
  __device__ __forceinline__ static Survey FindBest(Row& row) {
    if constexpr (std::is_same_v<T, double>) row.origin = FiniteBest(row);
    const Survey survey = row.TakeSurvey();
    // Any earlier, the next kernel's prefetching would compete with the survey.
    AllowNextKernel();
    row.best = ClusterReduce<Cluster>(survey.has_nan ? HUGE_VALF : survey.best, Max{});
    return survey;
  }

  // The same under the `settings` that are being read from `filters`.
  __device__ __forceinline__ static Survey FindBest(Row& row, const sampling::Filters& filters,
                                                    const sampling::Settings& settings) {
    // The survey needs only the sign, which a column of temperatures can change.
    row.sign = filters.common.Sign();
    if (filters.temperature) {
      __syncthreads();
      row.sign = settings.Sign();
    }
    const Survey survey = FindBest(row);
    row.depth_scale = settings.DepthScale();
    row.too_deep = settings.too_deep;
    return survey;
  }

  // The parts of this thread's share that hold a token of less than `depth`.
  __device__ static unsigned PartsAbove(const Row& row, const Survey& survey, float depth) {
    return Row::PartsWith(survey, [&](float logit) { return row.Depth(logit) < depth; });
  }

  __device__ static std::uint32_t FirstBest(const Row& row, const Survey& survey) {
    float best = row.best;
    if (best == HUGE_VALF) {  // It may stand for a NaN.
      Cluster::Sync();
      best = ClusterReduce<Cluster>(survey.best, Max{});
    }
    const auto is_best = [&](float logit) { return logit == best; };
    int first = INT32_MAX;
    if (is_best(survey.best) && best > -HUGE_VALF) {
      row.ForEachIf(
          is_best, [&](float /*logit*/, int id) { first = min(first, id); },
          Row::PartsWith(survey, is_best));
    }
    first = -ClusterReduce<Cluster>(-first, Max{});
    Cluster::Sync();
    return first == INT32_MAX ? 0 : first;
  }

  // Lists the first `k` tokens that have mass and a few more, and gives their number, which may be
  // more than fit. The k-th best of the threads' own best logits is at most the row's k-th best, so
  // only about `k` threads need to look at one batch again.
  __device__ static int GatherTopK(const Row& row, const Survey& survey, std::uint64_t k) {
    Shared& memory = shared();
    memory.list.Clear();
    memory.by_depth.Clear();
    if (row.HasMass(survey.best)) memory.by_depth.Count(Row::BinAt(row.Depth(survey.best)));
    return ListFirstBins(row, survey, k, memory.by_depth.template Close<Cluster>());
  }

  // The same for a `k` of the order of the cluster's threads, with a pass more.
  __device__ static int GatherManyTopK(const Row& row, const Survey& survey, std::uint64_t k) {
    shared().list.Clear();
    return ListFirstBins(row, survey, k, Tally(row, survey, Measure::kCount));
  }

  // The same for any tokens, however deep or crowded, in several passes. The list fits if `k` does.
  __device__ __noinline__ static int GatherTopKByKey(Row row, std::uint64_t k) {
    List& list = shared().list;
    Window window{0, kLastKey, 0};
    while (true) {
      Narrow<Cluster>(row, Measure::kCount, k, window, [&](const auto& visit) {
        row.ForEach([&](float logit, int id) {
          if (window.Holds(KeyOf(logit, id))) visit(KeyOf(logit, id));
        });
      });
      list.Clear();
      __syncthreads();
      bool fits = true;
      row.ForEach([&](float logit, int id) {
        if (fits && KeyOf(logit, id) <= window.last) fits = list.Append(KeyOf(logit, id));
      });
      const int count = list.Share();
      if (count <= List::kCapacity) return count;
    }
  }

  // Gives each of at most `kThreads` listed tokens a thread, and calls `at_last(own, goals)` in
  // that of the last one which the filters keep. It ends in a barrier. A block may call it alone.
  template <typename AtLast>
  __device__ static typename List::Ranked FilterList(const Row& row, int count,
                                                     const sampling::Settings& settings,
                                                     std::uint64_t whole_mass,
                                                     const AtLast& at_last) {
    Shared& memory = shared();
    const auto own =
        memory.list.Rank(count, [&](OrderKey key) { return SizeOf(row, key, Measure::kMass); });
    if (own.place == min(count, static_cast<int>(settings.k))) memory.top_k_mass = own.through;
    __syncthreads();
    if (own.place > 0) {
      const Goals goals{memory.top_k_mass, settings.TopPGoal(memory.top_k_mass, whole_mass)};
      if (own.Reaches(goals.top_p)) at_last(own, goals);
    }
    __syncthreads();
    return own;
  }

  // For any `k`. It leaves the tally of mass for `SelectTotal`.
  __device__ __forceinline__ static Goals FindGoals(const Row& row, const Survey& survey,
                                                    const sampling::Settings& settings) {
    std::uint64_t top_k_mass = 0;
    if (settings.HasTopK(row.size)) {
      const auto k = static_cast<std::uint64_t>(settings.k);
      const std::uint64_t count = Tally(row, survey, Measure::kCount);
      const Cut last = SelectTotal(row, survey, Measure::kCount, k < count ? k : count);
      top_k_mass = MassUpTo(row, last.key);
    }
    const std::uint64_t whole_mass = Tally(row, survey, Measure::kMass);
    if (top_k_mass == 0) top_k_mass = whole_mass;
    return {top_k_mass, settings.TopPGoal(top_k_mass, whole_mass)};
  }

  // The token at which the running total of the last tally reaches `goal`.
  __device__ __forceinline__ static Cut SelectTotal(const Row& row, const Survey& survey,
                                                    Measure measure, std::uint64_t goal) {
    const Place place = shared().by_depth.template Find<Cluster>(goal);
    return Select(row, PartsAbove(row, survey, EndOf(row, place.bin)), place, measure, goal);
  }

  __device__ __noinline__ static std::uint64_t MassUpTo(Row row, OrderKey last,
                                                        unsigned parts = Row::kAllParts) {
    const float lowest = last == kLastKey ? -HUGE_VALF : ValueOf(last);
    std::uint64_t mass = 0;
    row.ForEachIf(
        [&](float logit) {
          const float depth = row.Depth(logit);
          mass += depth < row.too_deep && logit > lowest ? Row::MassAt(depth) : 0;
          return depth < row.too_deep && logit == lowest;
        },
        [&](float tie, int id) {
          mass += KeyOf(tie, id) <= last ? Row::MassAt(row.Depth(tie)) : 0;
        },
        parts);
    mass = ClusterReduce<Cluster>(mass, Sum{});
    Cluster::Sync();
    return mass;
  }

 private:
  using Place = typename Histogram<sampling::kBins, kThreads>::Place;

  static constexpr int kBins = sampling::kBins;

  // The candidates that are left, and the total of the tokens ahead of them.
  struct Window {
    __device__ bool Holds(OrderKey key) const { return key >= first && key <= last; }

    OrderKey first;
    OrderKey last;
    std::uint64_t before;
  };

  struct Shared {
    Histogram<kBins, kThreads> by_depth;
    Histogram<kThreads, kThreads> by_key;
    List list;
    sampling::Settings settings;
    std::uint64_t top_k_mass;
    Cut cut;
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ static double FiniteBest(const Row& row) {
    double best = -HUGE_VAL;
    for (int id = Row::Thread(); id < row.size; id += Row::Threads()) {
      const double logit = row.logits[id * row.stride] * row.sign;
      if (logit > best && logit < HUGE_VAL) best = logit;
    }
    best = ClusterReduce<Cluster>(best, Max{});
    return isinf(best) ? 0 : best;
  }

  __device__ static std::uint32_t SizeOf(const Row& row, OrderKey key, Measure measure) {
    return measure == Measure::kCount ? 1 : Row::MassAt(row.Depth(ValueOf(key)));
  }

  // The depth at which the tokens of a bin end. Min-p may cut it short.
  __device__ static float EndOf(const Row& row, int bin) { return fminf(bin + 1.0F, row.too_deep); }

  // Lists the tokens down to the bin where `by_depth`, of `total` counts, reaches `k`.
  __device__ static int ListFirstBins(const Row& row, const Survey& survey, std::uint64_t k,
                                      std::uint64_t total) {
    Shared& memory = shared();
    float too_deep = row.too_deep;
    if (total >= k) too_deep = EndOf(row, memory.by_depth.template Find<Cluster>(k).bin);
    const auto is_high = [&](float logit) { return row.Depth(logit) < too_deep; };
    if (is_high(survey.best)) {
      row.ForEachIf(
          is_high, [&](float logit, int id) { memory.list.Append(KeyOf(logit, id)); },
          Row::PartsWith(survey, is_high));
    }
    return memory.list.Share();
  }

  // Fills `by_depth`, tags each token with its bin, and gives the total.
  __device__ __forceinline__ static std::uint64_t Tally(const Row& row, const Survey& survey,
                                                        Measure measure) {
    if (row.too_deep < kBins) {
      return TallyParts<true>(row, PartsAbove(row, survey, row.too_deep), measure);
    }
    return TallyParts<false>(row, Row::kAllParts, measure);
  }

  // Min-p costs two instructions for each token, and often leaves most parts with nothing to read.
  template <bool kHasMinP>
  __device__ __noinline__ static std::uint64_t TallyParts(Row row, unsigned parts,
                                                          Measure measure) {
    auto& histogram = shared().by_depth;
    // Tokens without mass go to a spare bin of their lane, and a count is a mass that does not fall
    // with depth. Both are cheaper than a branch.
    const int spare_bin = kBins + threadIdx.x % Histogram<kBins, kThreads>::kSpareBins;
    const float slope = measure == Measure::kCount ? 0.0F : Row::kSlope;
    const float top = measure == Measure::kCount ? 1.0F : sampling::kBestMass;
    histogram.Clear();
    row.TagEach(
        [&](float logit) {
          const float depth = fminf(row.Depth(logit), static_cast<float>(spare_bin));
          const int bin = Row::BinAt(depth);
          const bool is_dropped = kHasMinP && depth >= row.too_deep;
          histogram.Add(is_dropped ? spare_bin : bin, Row::MassAt(depth, slope, top));
          return bin;
        },
        kHasMinP ? parts : Row::kAllParts);
    return histogram.template Close<Cluster>();
  }

  // The token at which the running total of `Tally` reaches `goal`, which it does in `place`.
  __device__ __noinline__ static Cut Select(Row row, unsigned parts, Place place, Measure measure,
                                            std::uint64_t goal) {
    constexpr int kWorthRanking = 64;
    Shared& memory = shared();
    const auto shallowest = static_cast<float>(place.bin);
    const float too_deep = EndOf(row, place.bin);
    const auto is_in_bin = [&](float logit) {
      return row.Depth(logit) >= shallowest && row.Depth(logit) < too_deep;
    };

    Window window{0, kLastKey, place.before};
    int count = 0;
    for (bool is_first = true;; is_first = false) {
      if (!(is_first && row.has_tags && ListByTags(row, parts, place.bin, is_in_bin))) {
        memory.list.Clear();
        __syncthreads();
        bool fits = true;
        row.ForEachIf([&](float logit) { return fits && is_in_bin(logit); },
                      [&](float logit, int id) {
                        if (fits && window.Holds(KeyOf(logit, id))) {
                          fits = memory.list.Append(KeyOf(logit, id));
                        }
                      },
                      parts);
      }
      count = memory.list.Share();
      if (count <= List::kCapacity) break;
      Narrow<Cluster>(row, measure, goal, window, [&](const auto& visit) {
        row.ForEach([&](float logit, int id) {
          if (is_in_bin(logit) && window.Holds(KeyOf(logit, id))) visit(KeyOf(logit, id));
        });
      });
    }
    while (count > kWorthRanking) {
      Narrow<SingleBlock>(row, measure, goal, window,
                          [&](const auto& visit) { memory.list.ForEach(count, visit); });
      memory.list.Rewrite(count, [&](OrderKey key) { return window.Holds(key) ? key : kLastKey; });
      count = memory.list.OwnCount();
    }
    const auto own =
        memory.list.Rank(count, [&](OrderKey key) { return SizeOf(row, key, measure); });
    if (own.Reaches(goal - window.before)) {
      memory.cut = {own.key, window.before + own.before, window.before + own.through};
    }
    __syncthreads();
    return memory.cut;
  }

  // Lists the block's tokens in `bin` and reads few others, or fails if too many have its tag.
  template <typename IsInBin>
  __device__ static bool ListByTags(const Row& row, unsigned parts, int bin,
                                    const IsInBin& is_in_bin) {
    List& list = shared().list;
    list.Clear();
    __syncthreads();
    // Ids first, so that all their loads are in flight together.
    row.ForEachTagged(
        bin, is_in_bin, [&](int id) { return list.Append(id); }, parts);
    const int count = list.OwnCount();
    if (count > List::kCapacity) {
      __syncthreads();  // Before the list is cleared again.
      return false;
    }
    list.Rewrite(count, [&](OrderKey id) {
      const float logit = row[IdOf(id)];
      return is_in_bin(logit) ? KeyOf(logit, IdOf(id)) : kLastKey;
    });
    return true;
  }

  // Splits the window evenly, and keeps the part that holds the goal.
  template <typename Scope, typename ForEachKey>
  __device__ static void Narrow(const Row& row, Measure measure, std::uint64_t goal, Window& window,
                                const ForEachKey& for_each_key) {
    struct Min {
      __device__ std::uint32_t operator()(std::uint32_t a, std::uint32_t b) const {
        return min(a, b);
      }
    };
    std::uint32_t lowest = UINT32_MAX;  // Of the keys' high halves.
    std::uint32_t highest = 0;
    for_each_key([&](OrderKey key) {
      lowest = min(lowest, static_cast<std::uint32_t>(key >> 32));
      highest = max(highest, static_cast<std::uint32_t>(key >> 32));
    });
    const OrderKey first = max(window.first, OrderKey{ClusterReduce<Scope>(lowest, Min{})} << 32);
    const OrderKey last =
        min(window.last, OrderKey{ClusterReduce<Scope>(highest, Max{})} << 32 | row.size);
    const int shift = 64 - __clzll(static_cast<long long>((last - first) / kThreads));

    auto& histogram = shared().by_key;
    histogram.Clear();
    for_each_key([&](OrderKey key) {
      histogram.Add(static_cast<int>((key - first) >> shift) & (kThreads - 1),
                    SizeOf(row, key, measure));
    });
    histogram.template Close<Scope>();
    const auto part = histogram.template Find<Scope>(goal - window.before);
    window.first = first + (static_cast<OrderKey>(part.bin) << shift);
    window.last = window.first + ((OrderKey{1} << shift) - 1);
    window.before += part.before;
  }
};

inline constexpr std::size_t kMostStaticSharedBytes = 48 * 1024;

// The memory for a launch's tags, or 0 if they would not fit or not pay: a top-k seldom selects.
inline std::size_t TagBytesFor(const Context& context, const sampling::Logits& logits,
                               const sampling::Filters& filters, int cluster_size, int threads) {
  const std::size_t bytes = TagBytes(logits.vocabulary, cluster_size, threads);
  const bool fits = bytes + kMostStaticSharedBytes <= FactsOf(context).shared_bytes_per_block;
  return fits && logits.token_stride == 1 && !filters.HasTopK() ? bytes : 0;
}

}  // namespace infini::ops::gpu
