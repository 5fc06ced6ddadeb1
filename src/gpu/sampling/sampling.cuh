#pragma once

// A cluster of blocks samples a row, which it searches as `row_search.cuh` tells.

#include <cstdint>

#include "gpu/base/index_guard.h"
#include "gpu/sampling/row_search.cuh"

namespace infini::ops::gpu {

template <typename T, typename Cluster, int kThreads>
__device__ __forceinline__ void SampleRow(const Sampling::Args& args, std::int64_t output,
                                          std::int64_t logit_row, bool has_tags) {
  using Search = RowSearch<T, Cluster, kThreads>;
  const sampling::Settings& settings = Search::StartReadingSettings(args, output);
  typename Search::Row row(args.logits, logit_row);
  row.has_tags = has_tags;
  const auto survey = Search::FindBest(row, args.filters, settings);

  if (settings.IsGreedy() || isinf(row.best)) {
    const std::uint32_t id = Search::FirstBest(row, survey);
    if (Search::IsLeader()) args.out.Store(id, output);
    return;
  }

  if (settings.HasTopK(row.size) && settings.k <= kThreads) {
    const int count = Search::GatherTopK(row, survey, settings.k);
    if (count <= kThreads) {
      __shared__ std::uint64_t draw;
      const std::uint64_t whole_mass =
          settings.NeedsWholeMass() ? Search::MassUpTo(row, kLastKey) : 0;
      if (Cluster::Rank() != 0) return;
      const auto own = Search::FilterList(
          row, count, settings, whole_mass, [&](const auto& last, const auto& goals) {
            const std::uint64_t first = settings.FirstDraw(goals.top_p, goals.top_k_mass);
            draw = first <= last.through ? first : settings.SecondDraw(last.through);
          });
      if (own.Reaches(draw)) args.out.Store(IdOf(own.key), output);
      return;
    }
  }

  const auto select = [&](std::uint64_t mass) {
    return Search::SelectTotal(row, survey, sampling::Measure::kMass, mass);
  };
  const auto goals = Search::FindGoals(row, survey, settings);
  sampling::Cut drawn = select(settings.FirstDraw(goals.top_p, goals.top_k_mass));
  if (drawn.before >= goals.top_p) drawn = select(settings.SecondDraw(select(goals.top_p).through));
  if (Search::IsLeader()) args.out.Store(IdOf(drawn.key), output);
}

template <typename T, typename Cluster, int kThreads, int kBlocksPerMultiprocessor>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    SampleKernel(const Sampling::Args args, const IndexGuard guard, bool has_tags) {
  if (!args.indices) LogitRow<T, Cluster, kThreads>(args.logits, Cluster::Index()).PrefetchStart();
  WaitForPreviousKernel();
  for (std::int64_t output = Cluster::Index(); output < args.batch; output += Cluster::Count()) {
    const std::int64_t row = args.indices ? args.indices.Integer(output) : output;
    if (row >= 0 && row < args.logits.rows) {
      SampleRow<T, Cluster, kThreads>(args, output, row, has_tags);
    } else if (RowSearch<T, Cluster, kThreads>::IsLeader()) {
      guard.Report(row, args.logits.rows);
      args.out.Store(0, output);
    }
  }
}

inline std::size_t TagBytesFor(const Context& context, const Sampling::Args& args, int cluster_size,
                               int threads) {
  return TagBytesFor(context, args.logits, args.filters, cluster_size, threads);
}

// Launches a `SampleKernel`, after sending it the settings that are on the host.
void LaunchSampler(const Context& context, void (*kernel)(Sampling::Args, IndexGuard, bool),
                   int threads, int cluster_size, Sampling::Args args);

// For fp16, bf16 and fp32.
template <typename Cluster, int kThreads>
void LaunchSampler(const Context& context, const Sampling::Args& args, int cluster_size) {
  const auto kernel = DispatchFloat(args.logits.dtype, [](auto x) {
    return SampleKernel<decltype(x), Cluster, kThreads, kMaxBlockThreads / kThreads>;
  });
  LaunchSampler(context, kernel, kThreads, cluster_size, args);
}

}  // namespace infini::ops::gpu
