#include "cpu/product/tiling.h"

#include <algorithm>
#include <limits>

#include "cpu/base/parallel.h"

namespace infini::ops::cpu {
namespace {

// The time that one tile takes, in element loads. Writing an output costs a few.
int64_t TileCost(int64_t m, int64_t n, int64_t k, const TileLimits& limits) {
  return (m * n / limits.load_cost + m + n) * k + m * n;
}

}  // namespace

Tiling ChooseTiling(const ProductShape& shape, const TileLimits& limits, int64_t max_threads) {
  const auto [batch, m, n, k] = shape;
  const int64_t threads =
      std::clamp<int64_t>(batch * TileCost(m, n, k, limits) / GrainFor(1), 1, max_threads);

  Tiling best{};
  int64_t best_time = std::numeric_limits<int64_t>::max();
  const int64_t fewest_m_parts = CeilDiv(m, limits.max_m);
  for (int64_t m_parts = fewest_m_parts; m_parts < fewest_m_parts + threads; ++m_parts) {
    const int64_t tile_m = RoundUp(CeilDiv(m, m_parts), limits.m_step);
    const int64_t m_tiles = CeilDiv(m, tile_m);

    // Cut `n` into as many parts as fit the rounds that the fewest parts would need anyway.
    const int64_t fewest_n_parts = CeilDiv(n, std::min(limits.max_n, limits.max_area / tile_m));
    const int64_t rounds = CeilDiv(batch * m_tiles * fewest_n_parts, threads);
    const int64_t n_parts = rounds * threads / (batch * m_tiles);
    const int64_t tile_n = RoundUp(CeilDiv(n, n_parts), limits.n_step);

    const int64_t cost = TileCost(std::min(tile_m, m), tile_n, k, limits);
    if (rounds * cost < best_time) {
      best_time = rounds * cost;
      best = {tile_m, tile_n, m_tiles, CeilDiv(n, tile_n), GrainFor(cost)};
    }
    if (tile_m == limits.m_step) break;
  }
  return best;
}

int64_t ListGroups(const Groups& groups, int64_t m, RowTile* list) {
  int64_t count = 0;
  for (int64_t group = 0; group < groups.count; ++group) {
    const int64_t first = groups.End(group - 1, m), rows = groups.End(group, m) - first;
    if (rows > 0) list[count++] = {.group = group, .first_row = first, .rows = rows};
  }
  std::sort(list, list + count, [](const RowTile& x, const RowTile& y) {
    return x.rows != y.rows ? x.rows > y.rows : x.group < y.group;
  });
  return count;
}

int64_t PartsOfGroup(int64_t rows, int64_t all_rows) {
  // With 16, experts of 128 rows are 10% slower on AMX: each tile packs its rows again.
  constexpr int64_t kTilesPerThread = 4;
  const int64_t threads = MaxThreads();
  return threads == 1 || rows == all_rows ? threads
                                          : CeilDiv(kTilesPerThread * threads * rows, all_rows);
}

}  // namespace infini::ops::cpu
