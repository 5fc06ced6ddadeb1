// A thread owns the same words of every mask, since several masks may name one row.

#include "primitives/sampling/forbid_tokens.h"

#include <algorithm>

#include "cpu/base/kernel.h"
#include "cpu/base/parallel.h"

namespace infini::ops::cpu::baseline {
namespace {

constexpr int kWordBits = ForbidTokens::kWordBits;

// `args` is a copy, which the compiler knows that no store changes.
template <typename T>
void ForbidWords(const ForbidTokens::Args args, std::int64_t begin, std::int64_t end) {
  const T excluded = FromFloat<T>(-HUGE_VALF);
  const std::int64_t stride = args.logits.token_stride;
  for (std::int64_t mask = 0; mask < args.masks; ++mask) {
    const std::int64_t row = args.RowOf(mask);
    if (row == sampling::kNone) continue;
    for (std::int64_t word = begin; word < end; ++word) {
      T* const logits = args.logits.At<T>(row, word * kWordBits);
      std::uint32_t forbidden = args.Forbidden(mask, word);
      if (forbidden == ~0U && stride == 1) {
        std::fill_n(logits, kWordBits, excluded);
        continue;
      }
      for (; forbidden != 0; forbidden &= forbidden - 1) {
        logits[__builtin_ctz(forbidden) * stride] = excluded;
      }
    }
  }
}

bool ForbidByWords(const Context& /*context*/, const ForbidTokens::Args& args) {
  for (std::int64_t mask = 0; mask < args.masks; ++mask) {
    const std::int64_t row = args.RowOf(mask);
    if (row != sampling::kNone) RequireIndex("indices", row, args.logits.rows);
  }
  const auto forbid = sampling::DispatchAnyFloat(
      args.logits.dtype, [](auto zero) { return ForbidWords<decltype(zero)>; });
  ParallelFor(CeilDiv<std::int64_t>(args.logits.vocabulary, kWordBits),
              GrainFor(args.masks * kWordBits),
              [&](std::int64_t begin, std::int64_t end) { forbid(args, begin, end); });
  return true;
}

INFINI_OPS_CPU_KERNEL(ForbidTokens, ForbidByWords,
                      Features(sampling::kAnyFloats, kIndexTypes, ForbidTokens::Feature::kIndices));

}  // namespace
}  // namespace infini::ops::cpu::baseline
