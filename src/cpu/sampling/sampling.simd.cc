// A thread samples a row.

#include "cpu/sampling/logit_row.h"

namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL {
namespace {

using sampling::Cut;
using sampling::Measure;

template <typename T>
std::uint32_t Sample(const Sampling::Args& args, std::int64_t output) {
  const sampling::Settings settings = sampling::SettingsOf(args, output);
  search::LogitRow<T> row(args.logits, args.indices ? args.indices.Integer(output) : output,
                          settings);
  if (settings.IsGreedy() || !row.HasSoftmax()) return row.FirstBest();

  std::uint64_t whole_mass = 0;
  const bool has_top_k = settings.HasTopK(args.logits.vocabulary);
  if (has_top_k) {
    if (settings.NeedsWholeMass()) whole_mass = row.Tally(Measure::kMass).total();
    row.KeepTopK(settings.k);
  }
  const search::Histogram masses = row.Tally(Measure::kMass);
  const std::uint64_t goal =
      settings.TopPGoal(masses.total(), has_top_k ? whole_mass : masses.total());
  const auto select = [&](std::uint64_t mass) { return row.Select(masses, Measure::kMass, mass); };
  const Cut drawn = select(settings.FirstDraw(goal, masses.total()));
  return IdOf(drawn.before < goal ? drawn.key
                                  : select(settings.SecondDraw(select(goal).through)).key);
}

bool SampleRows(const Context& /*context*/, const Sampling::Args& args) {
  const auto sample =
      sampling::DispatchAnyFloat(args.logits.dtype, [](auto x) { return Sample<decltype(x)>; });
  search::ForEachRow(args.batch, args.logits.vocabulary,
                     [&](std::int64_t i) { args.out.Store(sample(args, i), i); });
  return true;
}

INFINI_OPS_CPU_KERNEL(Sampling, SampleRows, Features(kTopKTopPSampling, DataType::kFloat64));

}  // namespace
}  // namespace infini::ops::cpu::INFINI_OPS_CPU_LEVEL
