#pragma once

// A cluster of blocks samples a row. It reads the row once to find the best logit, and again for a
// histogram. Shared memory holds the histograms, a short list of candidates and, where there is
// room, a byte of each token's bin, which saves reading the row a third time to list one bin.
// All blocks of a cluster reach the same decisions, so none has to tell the others.

#include <cstdint>

#include "gpu/base/cluster.cuh"
#include "gpu/base/index_guard.h"
#include "gpu/sampling/candidate_list.cuh"
#include "gpu/sampling/histogram.cuh"
#include "gpu/sampling/logit_row.cuh"
#include "primitives/sampling/sampling.h"

namespace infini::ops::gpu {

template <typename T, typename Cluster, int kThreads>
class Sampler {
 public:
  __device__ static void Sample(const Sampling::Args& args, std::int64_t output,
                                std::int64_t logit_row, bool has_tags) {
    const sampling::Settings& settings = StartReadingSettings(args, output);
    Row row(args, logit_row);
    row.has_tags = has_tags;
    // The survey needs only the sign, which a column of temperatures can change.
    row.sign = args.common.Sign();
    if (args.temperature) {
      __syncthreads();
      row.sign = settings.Sign();
    }
    if constexpr (std::is_same_v<T, double>) row.origin = FiniteBest(row);
    const Survey survey = row.TakeSurvey();
    // Any earlier, the next kernel's prefetching would compete with the survey.
    AllowNextKernel();
    row.best = ClusterReduce<Cluster>(survey.has_nan ? HUGE_VALF : survey.best, Max{});
    row.depth_scale = settings.DepthScale();

    const auto store = [&](std::uint32_t id) { args.Store(output, id); };
    if (settings.IsGreedy() || isinf(row.best)) {
      const std::uint32_t id = FirstBest(row, survey);
      if (IsLeader()) store(id);
      return;
    }
    if (settings.HasTopK(row.size) && settings.k <= kThreads) {
      const int count = GatherTopK(row, survey, settings.k);
      if (count <= kThreads) {
        const std::uint64_t whole_mass = settings.NeedsWholeMass() ? MassUpTo(row, kLastKey) : 0;
        if (Cluster::Rank() == 0) SampleFromList(row, count, settings, whole_mass, store);
        return;
      }
    }
    const std::uint32_t id = SampleBySelecting(row, survey, settings);
    if (IsLeader()) store(id);
  }

  __device__ static bool IsLeader() { return Cluster::Rank() == 0 && threadIdx.x == 0; }

 private:
  using Row = LogitRow<T, Cluster, kThreads>;
  using Survey = typename Row::Survey;
  using List = CandidateList<Cluster, kThreads>;
  using Cut = sampling::Cut;
  using Place = typename Histogram<sampling::kBins, kThreads>::Place;

  static constexpr int kBins = sampling::kBins;

  enum class Measure { kCount, kMass };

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
    std::uint64_t draw_goal;
    Cut cut;
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // They are there after the next barrier.
  __device__ static const sampling::Settings& StartReadingSettings(const Sampling::Args& args,
                                                                   std::int64_t output) {
    constexpr int kSpacing = kThreads / Sampling::Args::kSettingParts;
    __syncthreads();
    if (threadIdx.x % kSpacing == 0) {
      args.ReadSettings(output, threadIdx.x / kSpacing, shared().settings);
    }
    return shared().settings;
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

  // Lists the first `k` tokens and a few more. The k-th best of the threads' own best logits is at
  // most the row's k-th best, so only about `k` threads need to look at one batch again.
  __device__ static int GatherTopK(const Row& row, const Survey& survey, std::uint64_t k) {
    Shared& memory = shared();
    memory.list.Clear();
    memory.by_depth.Clear();
    const float own_depth = row.Depth(survey.best);
    if (own_depth < kBins) memory.by_depth.Count(Row::BinAt(own_depth));
    float too_deep = kBins;
    if (memory.by_depth.template Close<Cluster>() >= k) {
      too_deep = static_cast<float>(memory.by_depth.template Find<Cluster>(k).bin + 1);
    }
    const auto is_high = [&](float logit) { return row.Depth(logit) < too_deep; };
    if (is_high(survey.best)) {
      row.ForEachIf(
          is_high, [&](float logit, int id) { memory.list.Append(KeyOf(logit, id)); },
          Row::PartsWith(survey, is_high));
    }
    return memory.list.Share();
  }

  template <typename Store>
  __device__ static void SampleFromList(const Row& row, int count,
                                        const sampling::Settings& settings,
                                        std::uint64_t whole_mass, const Store& store) {
    Shared& memory = shared();
    const auto own =
        memory.list.Rank(count, [&](OrderKey key) { return SizeOf(row, key, Measure::kMass); });
    if (own.place == min(count, static_cast<int>(settings.k))) memory.top_k_mass = own.through;
    __syncthreads();
    if (own.place > 0) {
      const std::uint64_t goal = settings.TopPGoal(memory.top_k_mass, whole_mass);
      if (own.Reaches(goal)) {
        const std::uint64_t first = settings.FirstDraw(goal, memory.top_k_mass);
        memory.draw_goal = first <= own.through ? first : settings.SecondDraw(own.through);
      }
    }
    __syncthreads();
    if (own.Reaches(memory.draw_goal)) store(IdOf(own.key));
  }

  __device__ static std::uint32_t SampleBySelecting(const Row& row, const Survey& survey,
                                                    const sampling::Settings& settings) {
    const auto select = [&](Measure measure, std::uint64_t goal) {
      const Place place = shared().by_depth.template Find<Cluster>(goal);
      const auto reaches_bin = [&](float logit) { return row.Depth(logit) < place.bin + 1.0F; };
      return Select(row, Row::PartsWith(survey, reaches_bin), place, measure, goal);
    };
    std::uint64_t top_k_mass = 0;
    if (settings.HasTopK(row.size)) {
      const auto k = static_cast<std::uint64_t>(settings.k);
      const std::uint64_t count = Tally(row, Measure::kCount);
      top_k_mass = MassUpTo(row, select(Measure::kCount, k < count ? k : count).key);
    }
    const std::uint64_t whole_mass = Tally(row, Measure::kMass);
    if (top_k_mass == 0) top_k_mass = whole_mass;
    const std::uint64_t goal = settings.TopPGoal(top_k_mass, whole_mass);
    const Cut drawn = select(Measure::kMass, settings.FirstDraw(goal, top_k_mass));
    if (drawn.before < goal) return IdOf(drawn.key);
    const std::uint64_t kept = select(Measure::kMass, goal).through;
    return IdOf(select(Measure::kMass, settings.SecondDraw(kept)).key);
  }

  __device__ static std::uint32_t SizeOf(const Row& row, OrderKey key, Measure measure) {
    return measure == Measure::kCount ? 1 : Row::MassAt(row.Depth(ValueOf(key)));
  }

  __device__ __noinline__ static std::uint64_t MassUpTo(Row row, OrderKey last) {
    const float lowest = last == kLastKey ? -HUGE_VALF : ValueOf(last);
    std::uint64_t mass = 0;
    row.ForEachIf(
        [&](float logit) {
          const float depth = row.Depth(logit);
          mass += depth < kBins && logit > lowest ? Row::MassAt(depth) : 0;
          return depth < kBins && logit == lowest;
        },
        [&](float tie, int id) {
          mass += KeyOf(tie, id) <= last ? Row::MassAt(row.Depth(tie)) : 0;
        });
    mass = ClusterReduce<Cluster>(mass, Sum{});
    Cluster::Sync();
    return mass;
  }

  // Fills `by_depth`, tags each token with its bin, and gives the total.
  __device__ __noinline__ static std::uint64_t Tally(Row row, Measure measure) {
    auto& histogram = shared().by_depth;
    // Tokens without mass go to a spare bin of their lane, and a count is a mass that does not fall
    // with depth. Both are cheaper than a branch.
    const auto spare_bin =
        static_cast<float>(kBins + threadIdx.x % Histogram<kBins, kThreads>::kSpareBins);
    const float slope = measure == Measure::kCount ? 0.0F : Row::kSlope;
    const float top = measure == Measure::kCount ? 1.0F : sampling::kBestMass;
    histogram.Clear();
    row.TagEach([&](float logit) {
      const float depth = fminf(row.Depth(logit), spare_bin);
      histogram.Add(Row::BinAt(depth), Row::MassAt(depth, slope, top));
      return Row::BinAt(depth);
    });
    return histogram.template Close<Cluster>();
  }

  // The token at which the running total of `Tally` reaches `goal`, which it does in `place`.
  __device__ __noinline__ static Cut Select(Row row, unsigned parts, Place place, Measure measure,
                                            std::uint64_t goal) {
    constexpr int kWorthRanking = 64;
    Shared& memory = shared();
    const auto is_in_bin = [&, shallowest = static_cast<float>(place.bin)](float logit) {
      return row.Depth(logit) >= shallowest && row.Depth(logit) < shallowest + 1;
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

template <typename T, typename Cluster, int kThreads, int kBlocksPerMultiprocessor>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    SampleKernel(const Sampling::Args args, const IndexGuard guard, bool has_tags) {
  using RowSampler = Sampler<T, Cluster, kThreads>;
  if (!args.indices) LogitRow<T, Cluster, kThreads>(args, Cluster::Index()).PrefetchStart();
  WaitForPreviousKernel();
  for (std::int64_t output = Cluster::Index(); output < args.batch; output += Cluster::Count()) {
    const std::int64_t row = args.indices ? args.indices.Integer(output) : output;
    if (row >= 0 && row < args.logit_rows) {
      RowSampler::Sample(args, output, row, has_tags);
    } else if (RowSampler::IsLeader()) {
      guard.Report(row, args.logit_rows);
      args.Store(output, 0);
    }
  }
}

inline bool HasTopK(const Sampling::Args& args) { return args.k || args.common.k > 0; }

inline constexpr std::size_t kMostStaticSharedBytes = 48 * 1024;

// The memory for a launch's tags, or 0 if they would not fit or not pay: a top-k seldom selects.
inline std::size_t TagBytesFor(const Context& context, const Sampling::Args& args, int cluster_size,
                               int threads) {
  const std::size_t bytes = TagBytes(args.vocabulary, cluster_size, threads);
  const bool fits = bytes + kMostStaticSharedBytes <= FactsOf(context).shared_bytes_per_block;
  return fits && args.token_stride == 1 && !HasTopK(args) ? bytes : 0;
}

// Launches a `SampleKernel`, after sending it the settings that are on the host.
void LaunchSampler(const Context& context, void (*kernel)(Sampling::Args, IndexGuard, bool),
                   int threads, int cluster_size, Sampling::Args args);

// For fp16, bf16 and fp32.
template <typename Cluster, int kThreads>
void LaunchSampler(const Context& context, const Sampling::Args& args, int cluster_size) {
  const auto kernel = DispatchFloat(args.dtype, [](auto x) {
    return SampleKernel<decltype(x), Cluster, kThreads, kMaxBlockThreads / kThreads>;
  });
  LaunchSampler(context, kernel, kThreads, cluster_size, args);
}

}  // namespace infini::ops::gpu
