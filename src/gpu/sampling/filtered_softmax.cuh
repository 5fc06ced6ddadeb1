#pragma once

// A cluster of blocks owns a row. It finds the last token kept as the sampler does, and then writes
// the row, reading again only those parts that keep a token.

#include <cstdint>

#include "gpu/sampling/row_search.cuh"
#include "primitives/sampling/filtered_softmax.h"

namespace infini::ops::gpu {

template <typename T, typename Cluster, int kThreads>
class DistributionWriter {
 public:
  __device__ static void Write(const FilteredSoftmax::Args& args, std::int64_t index,
                               bool has_tags) {
    const sampling::Settings& settings = Search::StartReadingSettings(args.filters, index);
    Row row(args.logits, index);
    row.has_tags = has_tags;
    const Survey survey = Search::FindBest(row, args.filters, settings);
    float* const out = args.out.At(index);
    const std::int64_t stride = args.out.strides[1];
    if (settings.IsGreedy() || isinf(row.best)) {
      const auto first = static_cast<int>(Search::FirstBest(row, survey));
      for (int id = Row::Thread(); id < row.size; id += Row::Threads()) {
        out[id * stride] = id == first ? 1 : 0;
      }
    } else {
      WriteUpTo(FindLastKept(row, survey, settings), row, survey, out, stride);
    }
  }

 private:
  using Search = RowSearch<T, Cluster, kThreads>;
  using Row = typename Search::Row;
  using Survey = typename Search::Survey;
  using Cut = sampling::Cut;

  // Its key is `kLastKey` if no token with mass is dropped.
  __device__ static Cut FindLastKept(const Row& row, const Survey& survey,
                                     const sampling::Settings& settings) {
    if (!settings.HasTopK(row.size) && settings.p.IsWhole()) {
      const unsigned parts = Search::PartsAbove(row, survey, row.too_deep);
      return {kLastKey, 0, Search::MassUpTo(row, kLastKey, parts)};
    }
    if (settings.HasTopK(row.size) && settings.k <= kThreads) {
      const int count = Search::GatherTopK(row, survey, settings.k);
      if (count <= kThreads) {
        __shared__ Cut cut;
        Search::FilterList(row, count, settings, 0, [&](const auto& last, const auto& /*goals*/) {
          cut = {last.key, last.before, last.through};
        });
        return cut;
      }
    }
    const std::uint64_t goal = Search::FindGoals(row, survey, settings).top_p;
    return Search::SelectTotal(row, survey, sampling::Measure::kMass, goal);
  }

  __device__ static void WriteUpTo(const Cut& last, const Row& row, const Survey& survey,
                                   float* out, std::int64_t stride) {
    constexpr int kStored = Row::kSize < kVectorSize<float> ? Row::kSize : kVectorSize<float>;
    const float lowest = last.key == kLastKey ? -HUGE_VALF : ValueOf(last.key);
    const auto last_id = static_cast<int>(IdOf(last.key));
    const float factor = 1 / static_cast<float>(last.through);
    const auto probability_of = [&](float logit, int id) {
      const bool is_kept = (logit > lowest) | ((logit == lowest) & (id <= last_id));
      return is_kept & row.HasMass(logit) ? Row::RealMassAt(row.Depth(logit)) * factor : 0.0F;
    };
    const auto address = reinterpret_cast<std::uintptr_t>(out + row.head);
    const bool is_aligned = stride == 1 && address % (kStored * sizeof(float)) == 0;
    row.ForEachVector(
        [&](const float(&logits)[Row::kSize], int id) {
#pragma unroll
          for (int first = 0; first < Row::kSize; first += kStored) {
            const auto stored = Vector<float, kStored>::Generate(
                [&](int i) { return probability_of(logits[first + i], id + first + i); });
            if (is_aligned) {
              stored.Store(out + id + first);
            } else {
#pragma unroll
              for (int i = 0; i < kStored; ++i) out[(id + first + i) * stride] = stored[i];
            }
          }
        },
        Row::PartsWith(survey, [&](float logit) { return logit >= lowest && row.HasMass(logit); }));
    row.ForEachLoose([&](float logit, int id) { out[id * stride] = probability_of(logit, id); });
  }
};

template <typename T, typename Cluster, int kThreads>
__global__ void __launch_bounds__(kThreads, kMaxBlockThreads / kThreads)
    FilteredSoftmaxKernel(const FilteredSoftmax::Args args, bool has_tags) {
  LogitRow<T, Cluster, kThreads>(args.logits, Cluster::Index()).PrefetchStart();
  WaitForPreviousKernel();
  for (std::int64_t row = Cluster::Index(); row < args.logits.rows; row += Cluster::Count()) {
    DistributionWriter<T, Cluster, kThreads>::Write(args, row, has_tags);
  }
}

template <typename T, typename Cluster>
void LaunchFilteredSoftmax(const Context& context, const FilteredSoftmax::Args& args,
                           int cluster_size) {
  constexpr int kThreads = 512;
  const std::size_t tag_bytes =
      args.filters.HasTopP()
          ? TagBytesFor(context, args.logits, args.filters, cluster_size, kThreads)
          : 0;
  Launch(context, FilteredSoftmaxKernel<T, Cluster, kThreads>,
         {GridFor(args.logits.rows) * cluster_size, kThreads, tag_bytes, cluster_size}, args,
         tag_bytes > 0);
}

}  // namespace infini::ops::gpu
