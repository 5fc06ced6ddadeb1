// A thread owns a row. It finds the last token kept as the sampler does, writes the masses, and
// then scales those chunks that have any.

#include "primitives/sampling/filtered_softmax.h"

#include <algorithm>

#include "cpu/sampling/logit_row.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

using sampling::Measure;
using search::kChunkSize;

constexpr std::int64_t kWriteAhead = 512;

// Gives their sum. Without `flatten`, GCC makes a call of each vector.
template <typename T>
[[gnu::flatten]] float WriteMasses(const search::LogitRow<T>& row, std::int64_t chunk, float* out,
                                   std::int64_t stride) {
  const std::int64_t end = chunk * kChunkSize + row.SizeOf(chunk);
  Vector sums{};
  if (stride == 1 && end % kLanes == 0) {
    row.ForEachMassOf(chunk, [&](Vector masses, std::int64_t id) {
      Prefetch(out, id + kWriteAhead);
      sums += masses;
      Store(out + id, masses);
    });
  } else {
    row.ForEachMassOf(chunk, [&](Vector masses, std::int64_t id) {
      sums += masses;
      StoreStrided(out + id * stride, stride, masses, std::min<std::int64_t>(end - id, kLanes));
    });
  }
  return ReduceSum(sums);
}

template <typename T>
void WriteRow(const FilteredSoftmax::Args& args, std::int64_t index) {
  const sampling::Settings settings = sampling::SettingsOf(args.filters, index);
  search::LogitRow<T> row(args.logits, index, settings);
  const std::int64_t size = args.logits.vocabulary;
  const std::int64_t stride = args.out.strides[1];
  float* const out = args.out.At(index);
  const auto clear = [=](std::int64_t first, std::int64_t count) {
    ForEachVector(count, [=](std::int64_t i, int lanes) {
      StoreStrided(out + (first + i) * stride, stride, Vector{}, lanes);
    });
  };
  if (settings.IsGreedy() || !row.HasSoftmax()) {
    clear(0, size);
    out[row.FirstBest() * stride] = 1;
    return;
  }

  if (settings.HasTopK(size)) row.KeepTopK(settings.k);
  if (!settings.p.IsWhole()) {
    const search::Histogram masses = row.Tally(Measure::kMass);
    const std::uint64_t goal = settings.TopPGoal(masses.total(), masses.total());
    row.KeepUpTo(row.Select(masses, Measure::kMass, goal).key);
  }

  double total = 0;
  for (std::int64_t chunk = 0; chunk < row.chunks(); ++chunk) {
    if (!row.KeepsAnyOf(chunk)) {
      clear(chunk * kChunkSize, row.SizeOf(chunk));
      continue;
    }
    total += WriteMasses(row, chunk, out, stride);
  }
  const auto factor = static_cast<float>(1 / total);
  for (std::int64_t chunk = row.chunks() - 1; chunk >= 0; --chunk) {
    if (!row.KeepsAnyOf(chunk)) continue;
    ForEachVector(row.SizeOf(chunk), [=](std::int64_t i, int lanes) {
      float* const masses = out + (chunk * kChunkSize + i) * stride;
      StoreStrided(masses, stride, LoadStrided(masses, stride, lanes) * factor, lanes);
    });
  }
}

bool WriteDistributions(const Context& /*context*/, const FilteredSoftmax::Args& args) {
  const auto write =
      sampling::DispatchAnyFloat(args.logits.dtype, [](auto x) { return WriteRow<decltype(x)>; });
  search::ForEachRow(args.logits.rows, args.logits.vocabulary,
                     [&](std::int64_t row) { write(args, row); });
  return true;
}

INFINI_OPS_CPU_KERNEL(FilteredSoftmax, WriteDistributions,
                      Features(sampling::kFilters, DataType::kFloat64));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
