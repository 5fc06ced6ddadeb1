// A thread owns a row. After the pass for its best logits, one more sums the exponentials, and a
// last one reads only the chunks that can hold one of the first tokens.

#include "primitives/sampling/rank_tokens.h"

#include <algorithm>
#include <cmath>

#include "cpu/sampling/logit_row.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

constexpr int kMostCandidates = 2 * RankTokens::kMostTokens + search::kChunkSize;

// Starts `keys` with the first `wanted` tokens, in order. The row holds no NaN.
template <typename T>
void ListFirstTokens(const search::LogitRow<T>& row, std::int64_t size, int wanted,
                     OrderKey (&keys)[kMostCandidates]) {
  int count = 0;
  float floor = wanted <= row.chunks() ? row.KthChunkBest(wanted) : -kInfinity;
  for (std::int64_t chunk = 0; chunk < row.chunks(); ++chunk) {
    if (row.BestOf(chunk) < floor) continue;
    row.ForEachVectorOf(chunk, [&](Vector logits, std::int64_t id) {
      for (std::uint32_t lanes = LaneMask(logits >= floor); lanes != 0; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        if (id + lane < size) keys[count++] = KeyOf(logits[lane], id + lane);
      }
    });
    if (count < 2 * wanted) continue;
    std::nth_element(keys, keys + wanted - 1, keys + count);
    count = wanted;
    // A later token that ties with the last one has a higher id.
    floor = std::nextafter(ValueOf(keys[wanted - 1]), kInfinity);
  }
  std::sort(keys, keys + count);
}

template <typename T>
void RankRow(const RankTokens::Args& args, std::int64_t index) {
  const search::LogitRow<T> row(args.logits, index, sampling::kUnfiltered);
  const std::int64_t size = args.logits.vocabulary;
  const float best = row.best();
  const float chosen = args.token_ids ? row[args.token_ids.Integer(index)] : NAN;

  double sum = 0;
  IntVector at_least{};
  for (std::int64_t chunk = 0; chunk < row.chunks(); ++chunk) {
    Vector sums{};
    row.ForEachVectorOf(chunk, [&](Vector logits, std::int64_t /*id*/) {
      sums += Exp(logits - best);
      at_least -= logits >= chosen;
    });
    sum += ReduceSum(sums);
  }
  // The padding of the last vector is -inf too.
  int rank =
      chosen == -kInfinity ? static_cast<int>(size - RoundUp<std::int64_t>(size, kLanes)) : 0;
  for (int lane = 0; lane < kLanes; ++lane) rank += at_least[lane];
  const RankTokens::Normalizer logprob{best,
                                       row.HasSoftmax() ? static_cast<float>(std::log(sum)) : NAN};
  args.StoreChosen(index, logprob(chosen), rank);

  if (args.count == 0 || !row.HasSoftmax()) {
    for (int place = 0; place < args.count; ++place) args.StoreTop(index, place, place, NAN);
    return;
  }
  OrderKey keys[kMostCandidates];
  ListFirstTokens(row, size, args.count, keys);
  for (int place = 0; place < args.count; ++place) {
    args.StoreTop(index, place, IdOf(keys[place]), logprob(ValueOf(keys[place])));
  }
}

bool RankRows(const Context& /*context*/, const RankTokens::Args& args) {
  for (std::int64_t row = 0; args.token_ids && row < args.logits.rows; ++row) {
    RequireIndex("token_ids", args.token_ids.Integer(row), args.logits.vocabulary);
  }
  const auto rank =
      sampling::DispatchAnyFloat(args.logits.dtype, [](auto x) { return RankRow<decltype(x)>; });
  search::ForEachRow(args.logits.rows, args.logits.vocabulary,
                     [&](std::int64_t row) { rank(args, row); });
  return true;
}

INFINI_OPS_CPU_KERNEL(RankTokens, RankRows, Features(kRanking, DataType::kFloat64));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
