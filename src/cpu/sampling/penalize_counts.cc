// A thread owns spans of rows. It passes over a run of tokens that were not seen with one test.

#include "primitives/sampling/penalize_counts.h"

#include <algorithm>
#include <cstring>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"

namespace infini::ops::cpu::baseline {
namespace {

constexpr int kRunSize = 16;
constexpr std::int64_t kSpanSize = 8192;

template <typename T>
std::uint64_t JoinedBitsOfRun(const T* values) {
  std::uint64_t words[kRunSize * sizeof(T) / sizeof(std::uint64_t)];
  std::memcpy(words, values, sizeof(words));
  std::uint64_t joined = 0;
  for (const std::uint64_t word : words) joined |= word;
  return joined;
}

// `args` is a copy, which the compiler knows that no store changes.
template <typename T>
void PenalizeSpan(const PenalizeCounts::Args args, std::int64_t row, std::int64_t begin) {
  const std::int64_t end = std::min(begin + kSpanSize, args.logits.vocabulary);
  const auto penalties = args.PenaltiesOf<T>(row);
  const std::int64_t last = penalties.last_token;
  for (std::int64_t first = begin; first < end; first += kRunSize) {
    if (args.HasDenseRows() && first + kRunSize <= end) {
      std::uint64_t seen = JoinedBitsOfRun(args.counts.At(row) + first);
      if (args.prompt_mask.data != nullptr) {
        seen |= JoinedBitsOfRun(args.prompt_mask.At(row) + first);
      }
      if (seen == 0) continue;
    }
    for (std::int64_t token = first; token < std::min(first + kRunSize, end); ++token) {
      if (args.WasSeen(row, token) && token != last) args.Apply(penalties, row, token);
    }
  }
  if (last >= begin && last < end) args.Apply(penalties, row, last);
}

bool PenalizeSpans(const Context& /*context*/, const PenalizeCounts::Args& args) {
  for (std::int64_t row = 0; args.last_tokens && row < args.logits.rows; ++row) {
    const std::int64_t last = args.last_tokens.Integer(row);
    if (last != sampling::kNone) RequireIndex("last_tokens", last, args.logits.vocabulary);
  }
  const auto penalize = sampling::DispatchAnyFloat(
      args.logits.dtype, [](auto zero) { return PenalizeSpan<decltype(zero)>; });
  const std::int64_t spans = CeilDiv(args.logits.vocabulary, kSpanSize);
  ParallelFor(args.logits.rows * spans, GrainFor(std::min(kSpanSize, args.logits.vocabulary)),
              [&](std::int64_t begin, std::int64_t end) {
                for (std::int64_t i = begin; i < end; ++i) {
                  penalize(args, i / spans, i % spans * kSpanSize);
                }
              });
  return true;
}

INFINI_OPS_CPU_KERNEL(PenalizeCounts, PenalizeSpans, kCountPenalties);

}  // namespace
}  // namespace infini::ops::cpu::baseline
