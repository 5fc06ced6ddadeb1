#pragma once

// A team of blocks samples a row. It reads the row once to find the best logit, and again, from
// cache, for each later step; shared memory holds only histograms and a short list of candidates.
// All blocks of a team reach the same decisions, so none has to tell the others.

#include <cstdint>

#include "gpu/candidate_list.cuh"
#include "gpu/histogram.cuh"
#include "gpu/index_guard.h"
#include "gpu/logit_row.cuh"
#include "gpu/team.cuh"
#include "ops/sampling.h"

namespace infini::ops::gpu {

template <typename T, typename Team, int kThreads>
class Sampler {
 public:
  __device__ static void Sample(const Sampling::Args& args, std::int64_t output,
                                std::int64_t logit_row) {
    const sampling::Settings& settings = ReadSettings(args, output);
    Row row(args, logit_row);
    row.sign = settings.Sign();
    row.depth_scale = settings.DepthScale();
    if constexpr (std::is_same_v<T, double>) row.origin = FiniteBest(row);
    const Survey survey = row.TakeSurvey();
    row.best = TeamReduce<Team>(survey.has_nan ? HUGE_VALF : survey.best, Max{});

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
        if (Team::Rank() == 0) SampleFromList(row, count, settings, whole_mass, store);
        return;
      }
    }
    const std::uint32_t id = SampleBySelecting(row, survey, settings);
    if (IsLeader()) store(id);
  }

  __device__ static bool IsLeader() { return Team::Rank() == 0 && threadIdx.x == 0; }

 private:
  using Row = LogitRow<T, Team, kThreads>;
  using Survey = typename Row::Survey;
  using List = CandidateList<Team, kThreads>;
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

  __device__ static const sampling::Settings& ReadSettings(const Sampling::Args& args,
                                                           std::int64_t output) {
    constexpr int kSpacing = kThreads / Sampling::Args::kSettingParts;
    __syncthreads();
    if (threadIdx.x % kSpacing == 0) {
      args.ReadSettings(output, threadIdx.x / kSpacing, shared().settings);
    }
    __syncthreads();
    return shared().settings;
  }

  __device__ static double FiniteBest(const Row& row) {
    double best = -HUGE_VAL;
    for (int id = Row::Thread(); id < row.size; id += Row::Threads()) {
      const double logit = row.logits[id * row.stride] * row.sign;
      if (logit > best && logit < HUGE_VAL) best = logit;
    }
    best = TeamReduce<Team>(best, Max{});
    return isinf(best) ? 0 : best;
  }

  __device__ static std::uint32_t FirstBest(const Row& row, const Survey& survey) {
    float best = row.best;
    if (best == HUGE_VALF) {  // It may stand for a NaN.
      Team::Sync();
      best = TeamReduce<Team>(survey.best, Max{});
    }
    const auto is_best = [&](float logit) { return logit == best; };
    int first = INT32_MAX;
    if (is_best(survey.best) && best > -HUGE_VALF) {
      row.ForEachIf(
          is_best, [&](float /*logit*/, int id) { first = min(first, id); },
          Row::PartsWith(survey, is_best));
    }
    first = -TeamReduce<Team>(-first, Max{});
    Team::Sync();
    return first == INT32_MAX ? 0 : first;
  }

  // Lists the first `k` tokens and a few more. The k-th best of the threads' own best logits is at
  // most the row's k-th best, so only about `k` threads need to look at one batch again.
  __device__ static int GatherTopK(const Row& row, const Survey& survey, std::uint64_t k) {
    Shared& memory = shared();
    memory.list.Clear();
    memory.by_depth.Clear();
    const float own_depth = row.Depth(survey.best);
    if (own_depth < kBins) memory.by_depth.AddWithoutCarry(static_cast<int>(own_depth), 1);
    float too_deep = kBins;
    if (memory.by_depth.template Close<Team>() >= k) {
      too_deep = static_cast<float>(memory.by_depth.template Find<Team>(k).bin + 1);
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
      const Place place = shared().by_depth.template Find<Team>(goal);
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
    mass = TeamReduce<Team>(mass, Sum{});
    Team::Sync();
    return mass;
  }

  // Fills `by_depth`, and gives its total.
  __device__ __noinline__ static std::uint64_t Tally(Row row, Measure measure) {
    auto& histogram = shared().by_depth;
    // Tokens without mass go to a spare bin of their lane, and a count is a mass that does not fall
    // with depth. Both are cheaper than a branch.
    const auto spare_bin =
        static_cast<float>(kBins + threadIdx.x % Histogram<kBins, kThreads>::kSpareBins);
    const float slope = measure == Measure::kCount ? 0.0F : Row::kSlope;
    const float top = measure == Measure::kCount ? 1.0F : sampling::kBestMass;
    const auto depth_of = [&](float logit) { return fminf(row.Depth(logit), spare_bin); };
    histogram.Clear();
    // Backwards, it starts with what the survey left in the cache.
    row.template ForEachIf<Direction::kBackwards>(
        [&](float logit) {
          const float depth = depth_of(logit);
          return histogram.AddWithoutCarry(static_cast<int>(depth), Row::MassAt(depth, slope, top));
        },
        [&](float logit, int /*id*/) { histogram.Carry(static_cast<int>(depth_of(logit))); });
    return histogram.template Close<Team>();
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
    while (true) {
      memory.list.Clear();
      __syncthreads();
      row.ForEachIf(
          is_in_bin,
          [&](float logit, int id) {
            if (window.Holds(KeyOf(logit, id))) memory.list.Append(KeyOf(logit, id));
          },
          parts);
      count = memory.list.Share();
      if (count <= List::kCapacity) break;
      Narrow<Team>(row, measure, goal, window, [&](const auto& visit) {
        row.ForEachSlowly([&](float logit, int id) {
          if (is_in_bin(logit) && window.Holds(KeyOf(logit, id))) visit(KeyOf(logit, id));
        });
      });
    }
    while (count > kWorthRanking) {
      Narrow<SoloTeam>(row, measure, goal, window,
                       [&](const auto& visit) { memory.list.ForEach(count, visit); });
      count = memory.list.Keep(count, window.first, window.last);
    }
    const auto own =
        memory.list.Rank(count, [&](OrderKey key) { return SizeOf(row, key, measure); });
    if (own.Reaches(goal - window.before)) {
      memory.cut = {own.key, window.before + own.before, window.before + own.through};
    }
    __syncthreads();
    return memory.cut;
  }

  // Splits the window evenly, and keeps the part that holds the goal.
  template <typename Who, typename ForEachKey>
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
    const OrderKey first = max(window.first, OrderKey{TeamReduce<Who>(lowest, Min{})} << 32);
    const OrderKey last =
        min(window.last, OrderKey{TeamReduce<Who>(highest, Max{})} << 32 | row.size);
    const int shift = 64 - __clzll(static_cast<long long>((last - first) / kThreads));

    auto& histogram = shared().by_key;
    histogram.Clear();
    for_each_key([&](OrderKey key) {
      histogram.Add(static_cast<int>((key - first) >> shift) & (kThreads - 1),
                    SizeOf(row, key, measure));
    });
    histogram.template Close<Who>();
    const auto part = histogram.template Find<Who>(goal - window.before);
    window.first = first + (static_cast<OrderKey>(part.bin) << shift);
    window.last = window.first + ((OrderKey{1} << shift) - 1);
    window.before += part.before;
  }
};

template <typename T, typename Team, int kThreads, int kBlocksPerMultiprocessor>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    SampleKernel(const Sampling::Args args, const IndexGuard guard) {
  using RowSampler = Sampler<T, Team, kThreads>;
  AllowNextKernel();
  if (!args.indices) LogitRow<T, Team, kThreads>(args, Team::Index()).PrefetchStart();
  WaitForPreviousKernel();
  for (std::int64_t output = Team::Index(); output < args.batch; output += Team::Count()) {
    const std::int64_t row = args.indices ? args.indices.Integer(output) : output;
    if (row >= 0 && row < args.logit_rows) {
      RowSampler::Sample(args, output, row);
    } else if (RowSampler::IsLeader()) {
      guard.Report(row, args.logit_rows);
      args.Store(output, 0);
    }
  }
}

// Launches a `SampleKernel`, after sending it the settings that are on the host.
void LaunchSampler(const Context& context, void (*kernel)(Sampling::Args, IndexGuard), int threads,
                   int team_size, Sampling::Args args);

}  // namespace infini::ops::gpu
