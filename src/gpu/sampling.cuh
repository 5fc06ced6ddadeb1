#pragma once

// A team of blocks samples a row. It reads the row once to find the best logit, and again, from
// cache, for each later step; shared memory holds only histograms and a short list of candidates.
// All blocks of a team reach the same decisions, so none has to tell the others.

#include <cstdint>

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
    if constexpr (std::is_same_v<T, double>) row.origin = FiniteBest(row);

    float own_best = -HUGE_VALF;
    bool has_nan = false;
    row.template ForEach<32>([&](float logit, int /*id*/) {
      own_best = fmaxf(own_best, logit);
      has_nan |= isnan(logit);
    });
    row.best = Reduce<Team>(has_nan ? HUGE_VALF : own_best, Max{});
    row.depth_scale = settings.DepthScale();

    const auto store = [&](std::uint32_t id) { args.Store(output, id); };
    if (settings.IsGreedy() || isinf(row.best)) {
      const std::uint32_t id = FirstBest(row, own_best);
      if (IsLeader()) store(id);
      return;
    }

    const bool has_top_k = settings.HasTopK(row.size);
    const std::uint64_t whole_mass = has_top_k && settings.NeedsWholeMass() ? WholeMass(row) : 0;
    if (has_top_k && settings.k <= kThreads) {
      const int count = GatherTopK(row, own_best, settings.k);
      if (count <= kThreads) {
        if (Team::Rank() == 0) SampleFromList(row, count, settings, whole_mass, store);
        return;
      }
    }

    OrderKey last = kLastKey;
    if (has_top_k) {
      const auto k = static_cast<std::uint64_t>(settings.k);
      const std::uint64_t count = Tally(row, Measure::kCount, last);
      last = Select(row, Measure::kCount, k < count ? k : count).key;
    }
    const std::uint64_t mass = Tally(row, Measure::kMass, last);
    std::uint64_t kept = settings.TopPGoal(mass, has_top_k ? whole_mass : mass);
    if (kept < mass && settings.filter != sampling::Filter::kClipped) {
      kept = Select(row, Measure::kMass, kept).total;
    }
    const OrderKey drawn = Select(row, Measure::kMass, settings.DrawGoal(kept)).key;
    if (IsLeader()) store(IdOf(drawn));
  }

  __device__ static bool IsLeader() { return Team::Rank() == 0 && threadIdx.x == 0; }

 private:
  using Row = LogitRow<T, Team, kThreads>;
  using Cut = sampling::Cut;

  static constexpr int kBins = sampling::kBins;
  static constexpr int kListSize = 2048;

  enum class Measure { kCount, kMass };

  struct Shared {
    Histogram<kBins, kThreads> by_depth;
    Histogram<kThreads, kThreads> by_key;
    OrderKey list[kListSize];
    std::uint32_t list_masses[kThreads];
    int own_count;
    int counts[Team::kMaxSize];  // Of this block and the next ones, in a circle.
    std::uint64_t announced[2];
    sampling::Settings settings;
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ static const sampling::Settings& ReadSettings(const Sampling::Args& args,
                                                           std::int64_t output) {
    constexpr int kSpacing = kThreads / 8;
    static_assert(Sampling::Args::kSettingParts * kSpacing <= kThreads);
    __syncthreads();
    if (threadIdx.x % kSpacing == 0) {
      args.ReadSettings(output, threadIdx.x / kSpacing, shared().settings);
    }
    __syncthreads();
    return shared().settings;
  }

  // For a `combine` that may see a value twice, or for a sum. `Who` must synchronize before it
  // reduces values of this kind again, or exits.
  template <typename Who, typename Value, typename Combine>
  __device__ static Value Reduce(Value value, Combine combine) {
    __shared__ BlockReduceStorage<Value> storage;
    __shared__ Value of_block;
    constexpr bool kSums = std::is_same_v<Combine, Sum>;
    value = BlockReduce(value, kSums ? Value{} : value, combine, storage);
    if constexpr (Who::kMaxSize == 1) return value;
    if (threadIdx.x == 0) of_block = value;
    Who::Sync();
    const int rank = threadIdx.x % Who::kMaxSize;
    const Value unused = kSums ? Value{} : value;
    return WarpReduce<Who::kMaxSize>(rank < Who::Size() ? Who::In(rank, of_block) : unused,
                                     combine);
  }

  __device__ static double FiniteBest(const Row& row) {
    double best = -HUGE_VAL;
    for (int id = Team::Rank() * kThreads + threadIdx.x; id < row.size;
         id += Team::Size() * kThreads) {
      const double logit = row.logits[id * row.stride] * row.sign;
      if (logit > best && logit < HUGE_VAL) best = logit;
    }
    best = Reduce<Team>(best, Max{});
    return isinf(best) ? 0 : best;
  }

  __device__ __noinline__ static std::uint32_t FirstBest(Row row, float own_best) {
    if (row.best == HUGE_VALF) {  // It may stand for a NaN.
      Team::Sync();
      row.best = Reduce<Team>(own_best, Max{});
    }
    int first = INT32_MAX;
    if (own_best == row.best) {
      row.ForEachIf([&](float logit) { return logit == own_best; },
                    [&](float /*logit*/, int id) { first = min(first, id); });
    }
    first = -Reduce<Team>(-first, Max{});
    Team::Sync();
    return row.best == -HUGE_VALF || first == INT32_MAX ? 0 : first;
  }

  __device__ __noinline__ static std::uint64_t WholeMass(Row row) {
    std::uint64_t mass = 0;
    row.ForEach([&](float logit, int /*id*/) {
      if (row.Depth(logit) < kBins) mass += Row::MassAt(row.Depth(logit));
    });
    return Reduce<Team>(mass, Sum{});
  }

  __device__ static void ClearList() {
    if (threadIdx.x == 0) shared().own_count = 0;
  }

  __device__ static void Append(float logit, int id) {
    const int place = atomicAdd(&shared().own_count, 1);
    if (place < kListSize) shared().list[place] = KeyOf(logit, id);
  }

  // Gives the length of the team's lists together. If that fits, each block now has all of them.
  __device__ static int ShareLists() {
    Shared& memory = shared();
    Team::Sync();
    const auto rank_after = [](int steps) { return (Team::Rank() + steps) & (Team::Size() - 1); };
    if (threadIdx.x < Team::kMaxSize) {
      const int steps = threadIdx.x;
      memory.counts[steps] =
          steps < Team::Size() ? Team::In(rank_after(steps), memory.own_count) : 0;
    }
    __syncthreads();
    int total = 0;
    for (const int count : memory.counts) total += count;
    for (int i = memory.counts[0] + threadIdx.x; i < total && total <= kListSize; i += kThreads) {
      int steps = 0;
      int place = i;
      while (place >= memory.counts[steps]) place -= memory.counts[steps++];
      memory.list[i] = Team::In(rank_after(steps), memory.list[place]);
    }
    Team::Sync();
    return total;
  }

  // Lists the first `k` tokens and a few more. The k-th best of the threads' own best logits is at
  // most the row's k-th best, so only about `k` threads need to look at their tokens again.
  __device__ static int GatherTopK(const Row& row, float own_best, std::int64_t k) {
    auto& histogram = shared().by_depth;
    ClearList();
    histogram.Clear();
    const float own_depth = row.Depth(own_best);
    if (own_depth < kBins) histogram.Add(static_cast<int>(own_depth), 1);
    histogram.template Accumulate<Team>();
    const auto too_deep = static_cast<float>(histogram.template Find<Team>(k) + 1);
    if (own_depth < too_deep) {
      row.ForEachIf([&](float logit) { return row.Depth(logit) < too_deep; }, Append);
    }
    return ShareLists();
  }

  // Each candidate has a thread, which adds up the candidates ahead of it.
  template <typename Store>
  __device__ static void SampleFromList(const Row& row, int count,
                                        const sampling::Settings& settings,
                                        std::uint64_t whole_mass, const Store& store) {
    Shared& memory = shared();
    const bool has_token = static_cast<int>(threadIdx.x) < count;
    const OrderKey key = has_token ? memory.list[threadIdx.x] : kLastKey;
    const std::uint32_t mass = has_token ? Row::MassAt(row.Depth(ValueOf(key))) : 0;
    memory.list_masses[threadIdx.x] = mass;
    __syncthreads();

    int place = 0;
    std::uint64_t before = 0;
    if (has_token) {
#pragma unroll 8
      for (int i = 0; i < count; ++i) {
        const bool is_ahead = memory.list[i] < key;
        place += is_ahead ? 1 : 0;
        before += is_ahead ? memory.list_masses[i] : 0;
      }
    }
    const auto reaches = [&](std::uint64_t goal) { return before < goal && goal <= before + mass; };

    if (has_token && place + 1 == min(count, static_cast<int>(settings.k))) {
      memory.announced[0] = before + mass;
    }
    __syncthreads();
    const std::uint64_t goal = settings.TopPGoal(memory.announced[0], whole_mass);
    if (reaches(goal)) {
      const bool clips = settings.filter == sampling::Filter::kClipped;
      memory.announced[1] = settings.DrawGoal(clips ? goal : before + mass);
    }
    __syncthreads();
    if (reaches(memory.announced[1])) store(IdOf(key));
  }

  __device__ static std::uint32_t SizeAt(float depth, Measure measure) {
    return measure == Measure::kCount ? 1 : Row::MassAt(depth);
  }

  // Fills `by_depth` with the tokens up to `last`, and gives their total.
  __device__ __noinline__ static std::uint64_t Tally(Row row, Measure measure, OrderKey last) {
    auto& histogram = shared().by_depth;
    histogram.Clear();
    row.ForEach([&](float logit, int id) {
      const float depth = row.Depth(logit);
      if (depth < kBins && KeyOf(logit, id) <= last) {
        histogram.Add(static_cast<int>(depth), SizeAt(depth, measure));
      }
    });
    histogram.template Accumulate<Team>();
    return histogram.template Before<Team>(kBins);
  }

  // The token at which the running total of `Tally` reaches `goal`.
  __device__ __noinline__ static Cut Select(Row row, Measure measure, std::uint64_t goal) {
    Shared& memory = shared();
    ClearList();
    const int bin = memory.by_depth.template Find<Team>(goal);
    const std::uint64_t before = memory.by_depth.template Before<Team>(bin);
    const auto is_in_bin = [&, shallowest = static_cast<float>(bin)](float logit) {
      return row.Depth(logit) >= shallowest && row.Depth(logit) < shallowest + 1;
    };
    row.ForEachIf(is_in_bin, Append);

    const int count = ShareLists();
    if (count <= kListSize) {
      return SelectByKey<SoloTeam>(row, measure, before, goal, [&](const auto& visit) {
#pragma unroll 1
        for (int i = threadIdx.x; i < count; i += kThreads) visit(memory.list[i]);
      });
    }
    return SelectByKey<Team>(row, measure, before, goal, [&](const auto& visit) {
      row.template ForEach<Row::kSize>([&](float logit, int id) {
        if (is_in_bin(logit)) visit(KeyOf(logit, id));
      });
    });
  }

  // Splits the candidates' range of keys evenly, and keeps the part that holds the goal, until one
  // candidate is left.
  template <typename Who, typename ForEachKey>
  __device__ static Cut SelectByKey(const Row& row, Measure measure, std::uint64_t before,
                                    std::uint64_t goal, const ForEachKey& for_each_key) {
    struct Lowest {
      __device__ OrderKey operator()(OrderKey a, OrderKey b) const { return a < b ? a : b; }
    };
    const auto size_of = [&](OrderKey key) { return SizeAt(row.Depth(ValueOf(key)), measure); };
    auto& histogram = shared().by_key;
    OrderKey first = 0;
    OrderKey last = kLastKey;
    while (true) {
      OrderKey lowest = kLastKey;
      OrderKey highest = 0;
      for_each_key([&](OrderKey key) {
        if (key < first || key > last) return;
        lowest = Lowest{}(lowest, key);
        highest = Max{}(highest, key);
      });
      first = Reduce<Who>(lowest, Lowest{});
      last = Reduce<Who>(highest, Max{});
      if (first >= last) break;

      const int shift = 64 - __clzll(static_cast<long long>((last - first) / kThreads));
      histogram.Clear();
      for_each_key([&](OrderKey key) {
        if (key < first || key > last) return;
        histogram.Add(static_cast<int>((key - first) >> shift), size_of(key));
      });
      histogram.template Accumulate<Who>();
      const int part = histogram.template Find<Who>(goal - before);
      before += histogram.template Before<Who>(part);
      first += static_cast<OrderKey>(part) << shift;
      last = first + ((OrderKey{1} << shift) - 1);
    }
    Who::Sync();
    return {first, before + size_of(first)};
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
