#include "primitives/sampling/penalize_repeats.h"

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"

namespace infini::ops::cpu::baseline {
namespace {

// `args` is a copy, which the compiler knows that no store to a mask changes.
template <typename T>
void PenalizeRow(const PenalizeRepeats::Args args, std::int64_t row) {
  const std::int64_t last = args.has_last_tokens ? args.last_tokens(row) : -1;
  for (std::int64_t token = 0; token < args.vocabulary; ++token) {
    args.Apply<T>(row, token, token == last);
  }
}

bool PenalizeRows(const Context& /*context*/, const PenalizeRepeats::Args& args) {
  for (std::int64_t row = 0; args.has_last_tokens && row < args.batch; ++row) {
    RequireIndex("last_tokens", args.last_tokens(row), args.vocabulary);
  }
  DispatchFloat(args.dtype, [&](auto zero) {
    ParallelFor(args.batch, GrainFor(args.vocabulary), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t row = begin; row < end; ++row) PenalizeRow<decltype(zero)>(args, row);
    });
  });
  return true;
}

INFINI_OPS_CPU_KERNEL(PenalizeRepeats, PenalizeRows,
                      Features(kFloats, kIndexTypes, PenalizeRepeats::Feature::kLastTokens));

}  // namespace
}  // namespace infini::ops::cpu::baseline
