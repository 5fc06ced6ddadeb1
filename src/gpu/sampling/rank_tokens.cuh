#pragma once

// A cluster of blocks owns a row. After the pass for the best logit, one more sums the exponentials
// and counts the rank. The first tokens are then gathered as for the sampler's top-k.

#include <cmath>
#include <cstdint>

#include "gpu/base/index_guard.h"
#include "gpu/sampling/row_search.cuh"
#include "primitives/sampling/rank_tokens.h"

namespace infini::ops::gpu {

template <typename T, typename Cluster, int kThreads>
class RowRanker {
 public:
  __device__ static void Rank(const RankTokens::Args& args, std::int64_t index,
                              const IndexGuard& guard) {
    Row row(args.logits, index);
    const std::int64_t token = args.token_ids ? args.token_ids.Integer(index) : sampling::kNone;
    const Survey survey = Search::FindBest(row);
    const bool has_token = token >= 0 && token < row.size;
    const float chosen = has_token ? row[static_cast<int>(token)] : NAN;
    const Totals totals = AddUp(row, chosen, args.ranks.view.data != nullptr);
    const RankTokens::Normalizer logprob{row.best, isinf(row.best) ? NAN : totals.log_sum};
    if (args.token_ids && Search::IsLeader()) {
      args.StoreChosen(index, guard.Check(token, row.size) ? logprob(chosen) : 0, totals.at_least);
    }

    if (args.count == 0 || isinf(row.best)) {
      for (int place = Row::Thread(); place < args.count; place += Row::Threads()) {
        args.StoreTop(index, place, place, NAN);
      }
      Cluster::Sync();
      return;
    }
    const int listed = ListFirstTokens(row, survey, args.count);
    Search::list().ForEachWithPlace(listed, [&](OrderKey key, int place) {
      if (place < args.count) args.StoreTop(index, place, IdOf(key), logprob(ValueOf(key)));
    });
  }

 private:
  using Search = RowSearch<T, Cluster, kThreads>;
  using Row = typename Search::Row;
  using Survey = typename Search::Survey;

  struct Totals {
    float log_sum;
    int at_least;
  };

  // The sum is an integer, so that the shape of the launch changes no bit. The sampler's masses are
  // too coarse for it: a long tail of tokens that have none still moves a logarithm.
  __device__ static Totals AddUp(const Row& row, float chosen, bool wants_rank) {
    const float unit = 0x1p63F / static_cast<float>(row.size);
    std::uint64_t sum = 0;
    int at_least = 0;
    const auto add = [&](float logit, int /*id*/) {
      sum += static_cast<std::uint64_t>(fmaxf(FastExp2((logit - row.best) * kLog2E) * unit, 0.0F));
      at_least += logit >= chosen ? 1 : 0;
    };
    row.ForEachVector([&](const float(&logits)[Row::kSize], int id) {
#pragma unroll
      for (int i = 0; i < Row::kSize; ++i) add(logits[i], id + i);
    });
    row.ForEachLoose(add);
    const std::uint64_t others =
        ClusterReduce<Cluster>(sum, Sum{}) - static_cast<std::uint64_t>(unit);
    return {log1pf(static_cast<float>(others) / unit),
            wants_rank ? ClusterReduce<Cluster>(at_least, Sum{}) : 0};
  }

  // Gives the length of a list that holds at least the first `count` tokens.
  __device__ static int ListFirstTokens(Row& row, const Survey& survey, int count) {
    // The bins then reach 88 below the best logit, where the sampler's end at 22.
    constexpr float kTemperature = 4;
    row.depth_scale = sampling::DepthScaleAt(kTemperature);
    const int listed = 2 * count <= Row::Threads() ? Search::GatherTopK(row, survey, count)
                                                   : Search::GatherManyTopK(row, survey, count);
    if (listed >= count && listed <= Search::List::kCapacity) return listed;
    return Search::GatherTopKByKey(row, count);
  }
};

template <typename T, typename Cluster, int kThreads>
__global__ void __launch_bounds__(kThreads, kMaxBlockThreads / kThreads)
    RankTokensKernel(const RankTokens::Args args, const IndexGuard guard) {
  LogitRow<T, Cluster, kThreads>(args.logits, Cluster::Index()).PrefetchStart();
  WaitForPreviousKernel();
  for (std::int64_t row = Cluster::Index(); row < args.logits.rows; row += Cluster::Count()) {
    RowRanker<T, Cluster, kThreads>::Rank(args, row, guard);
  }
}

template <typename T, typename Cluster>
void LaunchRankTokens(const Context& context, const RankTokens::Args& args, int cluster_size) {
  constexpr int kThreads = 512;
  Launch(context, RankTokensKernel<T, Cluster, kThreads>,
         {GridFor(args.logits.rows) * cluster_size, kThreads, 0, cluster_size}, args,
         IndexGuard(context, "token_ids"));
}

}  // namespace infini::ops::gpu
